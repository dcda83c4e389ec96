#include "kernels/linear.h"

#include "core/error.h"
#include "kernels/autograd.h"
#include "kernels/matmul.h"

namespace zerotrain {

std::function<at::Tensor()> Features::kept_for(const at::Tensor& weight_sink) const {
  if (!weight_sink.defined()) return nullptr;
  return rebuild ? rebuild : [kept = values] { return kept; };
}

at::Tensor project(const Features& x, const at::Tensor& weight, const at::Tensor& bias,
                   WeightLayout layout, const Onto& onto) {
  ZEROTRAIN_ASSERT(!bias.defined() || !onto.sum.defined());
  const bool wants_dx = wants_gradient(x.values);
  const at::Tensor weight_sink = gradient_sink(weight);
  const at::Tensor bias_sink = gradient_sink(bias);
  const auto input = x.kept_for(weight_sink);
  return record({x.values, onto.sum, weight, bias}, [&]() -> Recorded {
    const at::Tensor in_out = layout == WeightLayout::kInOut ? weight : weight.t();
    const at::Tensor y = onto.sum.defined() ? onto.sum.detach() : matmul_of(x.values, in_out, bias);
    if (onto.sum.defined() && !onto.unread) add_matmul(y, x.values, in_out);
    return {{y}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor& dy = gradients[0];
              if (weight_sink.defined()) {
                const auto [a, b] = layout == WeightLayout::kInOut ? std::pair(input().t(), dy)
                                                                   : std::pair(dy.t(), input());
                (claim_if_blank(weight_sink) ? write_matmul : add_matmul)(weight_sink, a, b, 1);
              }
              if (bias_sink.defined()) bias_sink.add_(dy.sum(0));
              return {wants_dx ? matmul_of(dy, in_out.t()) : at::Tensor(), dy};
            }};
  })[0];
}

}  // namespace zerotrain
