#include "kernels/head_weight.h"

#include <ATen/ops/constant_pad_nd.h>

#include "kernels/matmul.h"

namespace zerotrain {
namespace {

constexpr int64_t kAlignedColumns = 8;

}  // namespace

HeadWeight::HeadWeight(const at::Tensor& weight)
    : vocabulary_(weight.size(0)), body_(weight.detach()) {
  const int64_t aligned = vocabulary_ / kAlignedColumns * kAlignedColumns;
  if (weight.is_cpu() || aligned == vocabulary_ || aligned == 0) return;
  padding_ = aligned + kAlignedColumns - vocabulary_;
  tail_ = at::constant_pad_nd(body_.slice(0, aligned), {0, 0, 0, padding_});
  body_ = body_.slice(0, 0, aligned);
}

at::Tensor HeadWeight::logits(const at::Tensor& hidden, const at::Tensor& bias) const {
  if (padding_ == 0) return matmul_of(hidden, body_.t(), bias);
  at::Tensor all = hidden.new_empty({hidden.size(0), vocabulary_ + padding_});
  if (bias.defined()) all.copy_(at::constant_pad_nd(bias, {0, padding_}));
  const auto multiply = bias.defined() ? add_matmul : write_matmul;
  multiply(of_body(all), hidden, body_.t(), 1);
  multiply(of_tail(all), hidden, tail_.t(), 1);
  return all;
}

void HeadWeight::write_input_gradient(const at::Tensor& d_hidden,
                                      const at::Tensor& d_logits) const {
  write_matmul(d_hidden, of_body(d_logits), body_);
  if (padding_ > 0) add_matmul(d_hidden, of_tail(d_logits), tail_);
}

void HeadWeight::add_weight_gradient(const at::Tensor& d_weight, const at::Tensor& d_logits,
                                     const at::Tensor& hidden) const {
  add_matmul(d_weight.slice(0, 0, body_.size(0)), of_body(d_logits).t(), hidden);
  if (padding_ == 0) return;
  d_weight.slice(0, body_.size(0))
      .add_(matmul_of(of_tail(d_logits).t(), hidden).slice(0, 0, -padding_));
}

}  // namespace zerotrain
