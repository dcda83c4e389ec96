#include "kernels/norm.h"

#include "core/error.h"
#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

at::Tensor contiguous_if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.contiguous() : tensor;
}

// Enough slices to fill a GPU, but few enough that summing them is cheap.
int64_t rows_in_a_slice(const Normalization& norm, at::Device device) {
  const int64_t most_slices = !device.is_cpu() && norm.columns <= kNarrowNorm ? 8192 : 512;
  return std::max<int64_t>(8, ceil_div(norm.rows, most_slices));
}

// Returns the gradient of the sum, and adds to the weight's and the bias's gradient buffers.
at::Tensor backward(const Kernels& kernels, const Normalization& norm, const at::Tensor& sum,
                    const Tensors& gradients, const Tensors& gradient_buffers) {
  if (!gradients[0].defined()) return gradients[1];
  const at::Tensor d_out = gradients[0].contiguous();
  const at::Tensor d_sum = contiguous_if_defined(gradients[1]);
  at::Tensor d_x = sum.new_empty(sum.sizes());
  const int64_t slice_rows = rows_in_a_slice(norm, sum.device());
  const SlicedSum d_weight(gradient_buffers[0], ceil_div(norm.rows, slice_rows));
  const SlicedSum d_bias(gradient_buffers[1], ceil_div(norm.rows, slice_rows));
  kernels.norm_backward({norm, array_of(sum), array_of(d_out), array_of(d_sum), array_of(d_x),
                         slice_rows, array_of(d_weight.slices()), array_of(d_bias.slices())});
  d_weight.add_to_gradient_buffer(kernels);
  d_bias.add_to_gradient_buffer(kernels);
  return d_x;
}

}  // namespace

Normalized add_and_normalize(const Kernels& kernels, const at::Tensor& x, const Addend& addend,
                             const at::Tensor& weight, const at::Tensor& bias,
                             const NormSettings& settings, bool also_in_fp8) {
  if (x.numel() == 0) return {x, x, x.detach()};
  ZEROTRAIN_ASSERT(addend.term.defined() || !addend.own_sum);
  const Tensors gradient_buffers = {gradient_buffer_of(weight), gradient_buffer_of(bias)};
  const bool quantizes =
      also_in_fp8 && settings.kind == NormKind::kRms && x.size(1) % kFp8Alignment == 0;
  const Fp8Rows fp8 = quantizes ? Fp8Rows::empty(x, x.size(0), x.size(1)) : Fp8Rows();
  at::Tensor sum;
  const Tensors outputs = record({x, addend.term, weight, bias}, [&]() -> Recorded {
    const auto norm = [=, rows = x.size(0), scale = with_offset(weight, settings)] {
      return Normalization{rows, scale.numel(), settings.kind == NormKind::kLayer,
                           static_cast<float>(settings.epsilon), array_of(scale)};
    };
    const at::Tensor input = x.contiguous();
    const at::Tensor term = contiguous_if_defined(addend.term);
    const at::Tensor out = x.new_empty(x.sizes());
    sum = term.defined() ? x.new_empty(x.sizes()) : input.detach();
    const at::Tensor again = addend.own_sum ? x.new_empty(x.sizes()) : at::Tensor();
    const NormForward op{norm(),
                         array_of(input),
                         array_of(term),
                         array_of(bias),
                         term.defined() ? array_of(sum) : Array{},
                         array_of(out),
                         array_of(again)};
    quantizes ? kernels.norm_to_fp8({op, fp8.as_output()}) : kernels.norm_forward(op);
    return {{out, addend.own_sum ? again : sum.detach()}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor d_x = backward(kernels, norm(), sum, gradients, gradient_buffers);
              return {d_x, d_x};
            }};
  });
  return {outputs[0], outputs[1], sum, fp8};
}

at::Tensor with_offset(const at::Tensor& weight, const NormSettings& settings) {
  return settings.weight_offset == 0 ? weight : weight.to(at::kFloat).add(settings.weight_offset);
}

SlicedSum::SlicedSum(at::Tensor gradient_buffer, int64_t slices)
    : gradient_buffer_(std::move(gradient_buffer)),
      slices_(gradient_buffer_.defined()
                  ? gradient_buffer_.new_empty({slices, gradient_buffer_.numel()}, at::kFloat)
                  : gradient_buffer_) {}

void SlicedSum::add_to_gradient_buffer(const Kernels& kernels) const {
  if (gradient_buffer_.defined())
    kernels.add_rows(
        {slices_.size(0), slices_.size(1), array_of(slices_), array_of(gradient_buffer_)});
}

}  // namespace zerotrain
