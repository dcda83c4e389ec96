#include "kernels/recurrent/convolution.h"

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/recurrent/ops.h"

namespace zerotrain {

at::Tensor convolve_within_sequences(const Kernels& kernels, const at::Tensor& x,
                                     const Filters& filters, const at::Tensor& positions) {
  constexpr int64_t kSliceTokens = 128;
  const bool wants_d_weight = wants_gradient(filters.weight);
  const bool wants_d_bias = wants_gradient(filters.bias);
  return record({x, filters.weight, filters.bias}, [&]() -> Recorded {
    const at::Tensor input = x.detach();
    const at::Tensor filter = filters.weight.t().contiguous();
    const auto operation = [=, bias = filters.bias, function = filters.function](
                               const at::Tensor& out, const at::Tensor& d_out = {}) {
      return ShortConvolution{.tokens = input.size(0),
                              .channels = input.size(1),
                              .kernel_size = filter.size(0),
                              .positions = positions.data_ptr<int64_t>(),
                              .weight = array_of(filter),
                              .x = array_of(input[0]),
                              .x_stride = input.stride(0),
                              .function = function,
                              .out = array_of(out),
                              .d_out = array_of(d_out),
                              .bias = array_of(bias)};
    };
    const at::Tensor out = input.new_empty(input.sizes());
    kernels.convolve(operation(out));
    return {{out}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor d_sums = input.new_empty(input.sizes());
              kernels.convolve(operation(d_sums, gradients[0].contiguous()));
              const at::Tensor d_x = input.new_empty(input.sizes());
              at::Tensor slices;
              if (wants_d_weight) {
                slices = filter.new_empty(
                    {ceil_div(input.size(0), kSliceTokens), filter.size(0), filter.size(1)},
                    at::kFloat);
              }
              kernels.convolve_backward(
                  {operation(d_sums), array_of(d_x), kSliceTokens, array_of(slices)});
              return {d_x, wants_d_weight ? slices.sum(0).t().to(filter.scalar_type()) : slices,
                      wants_d_bias ? d_sums.sum(0) : at::Tensor()};
            }};
  })[0];
}

}  // namespace zerotrain
