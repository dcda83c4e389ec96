#include "kernels/fp8/projection.h"

#include "kernels/array.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

thread_local std::map<const void*, Fp8WeightCache::Copies>* fp8_weights = nullptr;

Fp8Rows fp8_weight(const Kernels& kernels, const at::Tensor& weight, bool transposes) {
  Fp8WeightCache::Copies own;
  auto& [rows, transpose] = fp8_weights != nullptr ? (*fp8_weights)[weight.data_ptr()] : own;
  if (transposes && transpose.defined()) return transpose;
  if (!rows.defined()) rows = to_fp8(kernels, weight);
  if (!transposes) return rows;
  transpose = transposed(kernels, rows);
  return transpose;
}

// The FP8 matmul can only overwrite its result.
void add_outer_products(const Kernels& kernels, const at::Tensor& gradient_buffer, const Fp8Rows& a,
                        const Fp8Rows& b) {
  const auto [left, right] = transposed_together(kernels, a, b);
  if (claim_if_unzeroed(gradient_buffer)) {
    fp8_matmul(left, right, {.out = gradient_buffer});
  } else {
    gradient_buffer.add_(fp8_matmul(left, right));
  }
}

at::Tensor placeholder_for(const Fp8Rows& x) {
  return x.codes.new_empty_strided(x.codes.sizes(), {0, 0}, at::kBFloat16);
}

}  // namespace

Fp8WeightCache::Fp8WeightCache() { fp8_weights = &copies_; }

Fp8WeightCache::~Fp8WeightCache() { fp8_weights = nullptr; }

at::Tensor project_in_fp8(const Kernels& kernels, const ProjectionInput& x,
                          const Fp8Projection& projection) {
  const at::Tensor& weight = projection.weight;
  const bool is_in_out = projection.layout == WeightLayout::kInOut;
  const bool wants_dx = wants_gradient(x.values);
  const at::Tensor weight_gradient_buffer = gradient_buffer_of(weight);
  const at::Tensor bias_gradient_buffer = gradient_buffer_of(projection.bias);
  const auto rebuild = weight_gradient_buffer.defined() ? x.rebuild : nullptr;
  const Fp8Rows kept = weight_gradient_buffer.defined() && !rebuild ? x.fp8 : Fp8Rows();
  const auto backward = [=, gradient = projection.gradient](const Tensors& gradients) -> Tensors {
    if (bias_gradient_buffer.defined()) bias_gradient_buffer.add_(gradients[0].sum(0));
    if (!weight_gradient_buffer.defined() && !wants_dx) return {};
    const Fp8Rows dy = gradient ? std::exchange(*gradient, {}) : to_fp8(kernels, gradients[0]);
    if (weight_gradient_buffer.defined()) {
      const Fp8Rows input = rebuild ? to_fp8(kernels, rebuild()) : kept;
      add_outer_products(kernels, weight_gradient_buffer, is_in_out ? input : dy,
                         is_in_out ? dy : input);
    }
    return {wants_dx ? fp8_matmul(dy, fp8_weight(kernels, weight, !is_in_out)) : at::Tensor()};
  };
  return record({x.values, weight, projection.bias}, [&]() -> Recorded {
    const at::Tensor y = x.values.new_empty({x.values.size(0), weight.size(is_in_out ? 1 : 0)});
    if (!projection.unread) {
      fp8_matmul(x.fp8, fp8_weight(kernels, weight, is_in_out),
                 {.bias = projection.bias, .out = y, .sums_fast = true});
    }
    return {{y}, backward};
  })[0];
}

ProjectionInput activate_in_fp8(const Kernels& kernels, const at::Tensor& x, Activation function,
                                const Fp8Gradient& gradient) {
  const Fp8Rows out = Fp8Rows::empty(x, x.size(0), x.size(1) / 2);
  const Tensors outputs = record({x}, [&]() -> Recorded {
    const at::Tensor input = x.contiguous();
    const auto operation = [=](const at::Tensor& d_out) {
      return ActivationForward{input.size(0),  input.size(1) / 2, function,
                               /*gated=*/true, array_of(input),   array_of(d_out)};
    };
    kernels.activation_to_fp8({operation({}), out.as_output()});
    const Backward backward = [=](const Tensors& gradients) -> Tensors {
      const at::Tensor d_out = gradients[0].contiguous();
      *gradient = Fp8Rows::empty(input, input.size(0), input.size(1));
      kernels.activation_backward_to_fp8({operation(d_out), gradient->as_output()});
      return {placeholder_for(*gradient)};
    };
    return {{placeholder_for(out)}, backward};
  });
  return {.values = outputs[0], .fp8 = out};
}

}  // namespace zerotrain
