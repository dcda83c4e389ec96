// Runs the fused delta rule's kernels, a thread for each of their tasks.
#pragma once

#include "kernels/cpu/tile_matmul.h"
#include "kernels/delta/backward.h"
#include "kernels/delta/forward.h"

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

}  // namespace zerotrain::ZEROTRAIN_ISA
