// Runs the fused kernels of the delta rule and of Mamba-2, a thread for each of their tasks.
#pragma once

#include "kernels/cpu/tile_matmul.h"
#include "kernels/recurrent/delta_backward.h"
#include "kernels/recurrent/delta_forward.h"
#include "kernels/recurrent/mamba_backward.h"

namespace zerotrain::ZEROTRAIN_ISA {

// Products of decays often underflow, and some processors take a hundred cycles for each denormal.
class FlushedDenormals {
#ifdef __x86_64__
 public:
  FlushedDenormals() { __builtin_ia32_ldmxcsr(before_ | kFlushToZero); }
  ~FlushedDenormals() { __builtin_ia32_ldmxcsr(before_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  unsigned before_ = __builtin_ia32_stmxcsr();
#endif
};

template <template <class> class Kernel, class Op>
void run_tasks(const Op& op) {
  const int64_t tasks = Kernel<Block>::tasks(op);
#pragma omp parallel for schedule(static)
  for (int64_t task = 0; task < tasks; ++task) {
    [[maybe_unused]] const FlushedDenormals flushed;
    Kernel<Block> kernel;
    kernel.run(op, static_cast<unsigned>(task));
  }
}

inline void delta_rule(const DeltaRule& op) {
  run_tasks<delta::Preparation>(op);
  run_tasks<delta::Scan>(op);
}

inline void delta_rule_backward(const DeltaRuleBackward& op) {
  run_tasks<delta::BackwardScan>(op);
  run_tasks<delta::Gradients>(op);
}

inline void mamba_scan(const MambaScan& op) {
  run_tasks<mamba::States>(op);
  run_tasks<mamba::Outputs>(op);
}

inline void mamba_scan_backward(const MambaScanBackward& op) {
  run_tasks<mamba::States>(op.forward);
  run_tasks<mamba::StateGradients>(op);
  run_tasks<mamba::Gradients>(op);
}

}  // namespace zerotrain::ZEROTRAIN_ISA
