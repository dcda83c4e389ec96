#include "kernels/norm.h"

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

at::Tensor contiguous_if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.contiguous() : tensor;
}

// Returns the gradient of the sum, and adds to the sinks.
at::Tensor backward(const Kernels& kernels, const Normalization& norm, const at::Tensor& sum,
                    const Tensors& gradients, const Tensors& sinks) {
  if (!gradients[0].defined()) return gradients[1];
  const at::Tensor d_out = gradients[0].contiguous();
  const at::Tensor d_sum = contiguous_if_defined(gradients[1]);
  at::Tensor d_x = sum.new_empty(sum.sizes());
  // Enough slices to fill a GPU, but few enough that summing them is cheap.
  const int64_t slice_rows = std::max<int64_t>(8, ceil_div(norm.rows, 512));
  Tensors slices(sinks.size());
  for (size_t i = 0; i < sinks.size(); ++i) {
    if (sinks[i].defined())
      slices[i] = sum.new_zeros({ceil_div(norm.rows, slice_rows), norm.columns}, at::kFloat);
  }
  kernels.norm_backward({norm, array_of(sum), array_of(d_out), array_of(d_sum), array_of(d_x),
                         slice_rows, array_of(slices[0]), array_of(slices[1])});
  for (size_t i = 0; i < sinks.size(); ++i) {
    if (sinks[i].defined()) sinks[i].add_(slices[i].sum(0));
  }
  return d_x;
}

}  // namespace

Normalized add_and_normalize(const Kernels& kernels, const at::Tensor& x, const at::Tensor& addend,
                             const at::Tensor& weight, const at::Tensor& bias,
                             const NormSettings& settings) {
  if (x.numel() == 0) return {x, x};
  const Tensors sinks = {gradient_sink(weight), gradient_sink(bias)};
  const Tensors outputs = record({x, addend, weight, bias}, [&]() -> Recorded {
    const at::Tensor scale =
        settings.weight_offset == 0 ? weight : weight.to(at::kFloat).add(settings.weight_offset);
    const auto norm = [=, rows = x.size(0)] {
      return Normalization{rows, scale.numel(), settings.kind == NormKind::kLayer,
                           static_cast<float>(settings.epsilon), array_of(scale)};
    };
    const at::Tensor input = x.contiguous();
    const at::Tensor term = contiguous_if_defined(addend);
    const at::Tensor out = x.new_empty(x.sizes());
    const at::Tensor sum = term.defined() ? x.new_empty(x.sizes()) : input;
    kernels.norm_forward({norm(), array_of(input), array_of(term), array_of(bias),
                          term.defined() ? array_of(sum) : Array{}, array_of(out)});
    return {{out, sum.detach()}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor d_x = backward(kernels, norm(), sum, gradients, sinks);
              return {d_x, d_x};
            }};
  });
  return {outputs[0], outputs[1]};
}

}  // namespace zerotrain
