// A head's sink is one more score in each of its softmaxes, which has no value. A kernel need not
// know: its backward is right as it is, once its result and its log-sums have taken the sinks in.
#pragma once

#include "device/aten.h"

namespace zerotrain {

// In place. `out` is [tokens, heads, head_size], and `log_sum_exps` [tokens, heads].
inline void take_in_sinks(const at::Tensor& out, const at::Tensor& log_sum_exps,
                          const at::Tensor& sinks) {
  out.mul_(log_sum_exps.sub(sinks).sigmoid_().unsqueeze(2));
  log_sum_exps.copy_(log_sum_exps.logaddexp(sinks.to(at::kFloat)));
}

// In fp32, from what that left.
inline at::Tensor gradient_of_sinks(const at::Tensor& out, const at::Tensor& d_out,
                                    const at::Tensor& log_sum_exps, const at::Tensor& sinks) {
  return sinks.sub(log_sum_exps)
      .exp_()
      .mul_(out.mul(d_out).sum(2, false, at::kFloat))
      .sum(0)
      .neg_();
}

}  // namespace zerotrain
