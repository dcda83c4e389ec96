#include "kernels/linear.h"

#include <ATen/ops/addmm.h>

#include "core/device.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

// Without instructions for a 16-bit type, LibTorch's CPU GEMM is many times slower than in fp32.
bool is_emulated(const at::Tensor& tensor) {
  return tensor.is_cpu() && !cpu_computes_in(dtype_of(tensor));
}

at::Tensor widened(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.to(at::kFloat) : tensor;
}

}  // namespace

at::Tensor product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  if (is_emulated(a)) return product(widened(a), widened(b), widened(bias)).to(a.scalar_type());
  return bias.defined() ? at::addmm(bias, a, b) : a.mm(b);
}

void add_product(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b) {
  if (a.size(1) == 0) return;
  if (is_emulated(a)) {
    target.add_(widened(a).mm(widened(b)));
  } else {
    target.addmm_(a, b);
  }
}

at::Tensor project(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                   WeightLayout layout) {
  const bool wants_dx = wants_gradient(x);
  const at::Tensor weight_sink = gradient_sink(weight);
  const at::Tensor bias_sink = gradient_sink(bias);
  return record({x, weight, bias}, [&]() -> Recorded {
    const at::Tensor in_out = layout == WeightLayout::kInOut ? weight : weight.t();
    const at::Tensor saved_x = weight_sink.defined() ? x : at::Tensor();
    return {{product(x, in_out, bias)}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor& dy = gradients[0];
              if (weight_sink.defined() && layout == WeightLayout::kInOut) {
                add_product(weight_sink, saved_x.t(), dy);
              } else if (weight_sink.defined()) {
                add_product(weight_sink, dy.t(), saved_x);
              }
              if (bias_sink.defined()) bias_sink.add_(dy.sum(0));
              return {wants_dx ? product(dy, in_out.t()) : at::Tensor()};
            }};
  })[0];
}

}  // namespace zerotrain
