#include "kernels/linear.h"

#include "core/error.h"
#include "kernels/autograd.h"
#include "kernels/matmul.h"
#include "kernels/weight_gradient.h"

namespace zerotrain {
namespace {

at::Tensor output_of(const at::Tensor& x, const at::Tensor& in_out, const at::Tensor& bias,
                     const Onto& onto) {
  if (!onto.sum.defined())
    return onto.unread ? x.new_empty({x.size(0), in_out.size(1)}) : matmul_of(x, in_out, bias);
  at::Tensor sum = onto.sum.detach();
  if (!onto.unread) add_matmul(sum, x, in_out);
  return sum;
}

}  // namespace

std::function<at::Tensor()> ProjectionInput::kept_for(
    const at::Tensor& weight_gradient_buffer) const {
  if (!weight_gradient_buffer.defined()) return nullptr;
  return rebuild ? rebuild : [kept = values] { return kept; };
}

at::Tensor project(const ProjectionInput& x, const at::Tensor& weight, const at::Tensor& bias,
                   WeightLayout layout, const Onto& onto) {
  ZEROTRAIN_ASSERT(!bias.defined() || !onto.sum.defined());
  const bool wants_dx = wants_gradient(x.values);
  const at::Tensor weight_gradient_buffer = gradient_buffer_of(weight);
  const at::Tensor bias_gradient_buffer = gradient_buffer_of(bias);
  const auto input = x.kept_for(weight_gradient_buffer);
  return record({x.values, onto.sum, weight, bias}, [&]() -> Recorded {
    const at::Tensor in_out = layout == WeightLayout::kInOut ? weight : weight.t();
    return {{output_of(x.values, in_out, bias, onto)}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor& dy = gradients[0];
              if (weight_gradient_buffer.defined()) {
                const auto [a, b] = layout == WeightLayout::kInOut ? std::pair(input().t(), dy)
                                                                   : std::pair(dy.t(), input());
                add_weight_gradient(weight_gradient_buffer, a, b);
              }
              if (bias_gradient_buffer.defined()) bias_gradient_buffer.add_(dy.sum(0));
              return {wants_dx ? matmul_of(dy, in_out.t()) : at::Tensor(), dy};
            }};
  })[0];
}

}  // namespace zerotrain
