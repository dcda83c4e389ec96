// Launches the fused kernels of the delta rule and of Mamba-2, a block for each of their tasks.
#pragma once

#include "kernels/cuda/tile_matmul.cuh"
#include "kernels/recurrent/delta_backward.h"
#include "kernels/recurrent/delta_forward.h"
#include "kernels/recurrent/mamba_backward.h"

namespace zerotrain::cuda {

template <template <class> class Kernel, class Op>
__device__ void run_task(const Op& op) {
  if constexpr (kCompiledForTensorCores) shared_memory<Kernel<Block>>().run(op, blockIdx.x);
}

template <template <class> class Kernel, class Op>
void launch_tasks(void (*kernel)(Op), const Op& op) {
  launch(kernel, static_cast<unsigned>(Kernel<Block>::tasks(op)), kThreads, op,
         sizeof(Kernel<Block>));
}

__global__ void __launch_bounds__(kThreads, 2) delta_preparation_kernel(const DeltaRule op) {
  run_task<delta::Preparation>(op);
}

__global__ void __launch_bounds__(kThreads, 2) delta_scan_kernel(const DeltaRule op) {
  run_task<delta::Scan>(op);
}

__global__ void __launch_bounds__(kThreads, 2)
    delta_backward_scan_kernel(const DeltaRuleBackward op) {
  run_task<delta::BackwardScan>(op);
}

__global__ void __launch_bounds__(kThreads, 1) delta_gradients_kernel(const DeltaRuleBackward op) {
  run_task<delta::Gradients>(op);
}

inline void delta_preparation(const DeltaRule& op) {
  launch_tasks<delta::Preparation>(delta_preparation_kernel, op);
}

inline void delta_scan(const DeltaRule& op) { launch_tasks<delta::Scan>(delta_scan_kernel, op); }

inline void delta_backward_scan(const DeltaRuleBackward& op) {
  launch_tasks<delta::BackwardScan>(delta_backward_scan_kernel, op);
}

inline void delta_gradients(const DeltaRuleBackward& op) {
  launch_tasks<delta::Gradients>(delta_gradients_kernel, op);
}

inline void delta_rule(const DeltaRule& op) {
  delta_preparation(op);
  delta_scan(op);
}

inline void delta_rule_backward(const DeltaRuleBackward& op) {
  delta_backward_scan(op);
  delta_gradients(op);
}

__global__ void __launch_bounds__(kThreads, 2) mamba_states_kernel(const MambaScan op) {
  run_task<mamba::States>(op);
}

__global__ void __launch_bounds__(kThreads, 2) mamba_outputs_kernel(const MambaScan op) {
  run_task<mamba::Outputs>(op);
}

__global__ void __launch_bounds__(kThreads, 2)
    mamba_state_gradients_kernel(const MambaScanBackward op) {
  run_task<mamba::StateGradients>(op);
}

__global__ void __launch_bounds__(kThreads, 1) mamba_gradients_kernel(const MambaScanBackward op) {
  run_task<mamba::Gradients>(op);
}

inline void mamba_states(const MambaScan& op) {
  launch_tasks<mamba::States>(mamba_states_kernel, op);
}

inline void mamba_outputs(const MambaScan& op) {
  launch_tasks<mamba::Outputs>(mamba_outputs_kernel, op);
}

inline void mamba_state_gradients(const MambaScanBackward& op) {
  launch_tasks<mamba::StateGradients>(mamba_state_gradients_kernel, op);
}

inline void mamba_gradients(const MambaScanBackward& op) {
  launch_tasks<mamba::Gradients>(mamba_gradients_kernel, op);
}

inline void mamba_scan(const MambaScan& op) {
  mamba_states(op);
  mamba_outputs(op);
}

inline void mamba_scan_backward(const MambaScanBackward& op) {
  mamba_states(op.forward);
  mamba_state_gradients(op);
  mamba_gradients(op);
}

}  // namespace zerotrain::cuda
