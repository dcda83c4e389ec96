// An attention sink is one more score in each of a head's softmaxes, with no value vector. A kernel
// need not know about sinks: its backward is right as it is, once the sinks have been applied to
// its output and its log-sum-exps.
#pragma once

#include "device/aten.h"

namespace zerotrain {

// Applies the sinks in place. `out` is [tokens, heads, head_size], and `log_sum_exps` [tokens,
// heads].
inline void apply_sinks(const at::Tensor& out, const at::Tensor& log_sum_exps,
                        const at::Tensor& sinks) {
  out.mul_(log_sum_exps.sub(sinks).sigmoid_().unsqueeze(2));
  log_sum_exps.copy_(log_sum_exps.logaddexp(sinks.to(at::kFloat)));
}

// The sinks' gradient in fp32, from the `out` and `log_sum_exps` that `apply_sinks` left.
inline at::Tensor gradient_of_sinks(const at::Tensor& out, const at::Tensor& d_out,
                                    const at::Tensor& log_sum_exps, const at::Tensor& sinks) {
  return sinks.sub(log_sum_exps)
      .exp_()
      .mul_(out.mul(d_out).sum(2, false, at::kFloat))
      .sum(0)
      .neg_();
}

}  // namespace zerotrain
