#include "kernels/delta/convolution.h"

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/delta/ops.h"

namespace zerotrain {

at::Tensor convolve_within_sequences(const Kernels& kernels, const at::Tensor& x,
                                     const at::Tensor& weight, const at::Tensor& positions) {
  constexpr int64_t kSliceTokens = 128;
  const bool wants_d_weight = wants_gradient(weight);
  return record({x, weight}, [&]() -> Recorded {
    const at::Tensor input = x.contiguous();
    const at::Tensor filter = weight.t().contiguous();
    const auto operation = [=](const at::Tensor& out) {
      return ShortConvolution{
          input.size(0),    input.size(1),   filter.size(0), positions.data_ptr<int64_t>(),
          array_of(filter), array_of(input), array_of(out)};
    };
    const at::Tensor out = input.new_empty(input.sizes());
    kernels.convolve(operation(out));
    return {{out}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor d_x = input.new_empty(input.sizes());
              at::Tensor slices;
              if (wants_d_weight) {
                slices = filter.new_empty(
                    {ceil_div(input.size(0), kSliceTokens), filter.size(0), filter.size(1)},
                    at::kFloat);
              }
              kernels.convolve_backward({operation(gradients[0].contiguous()), array_of(d_x),
                                         kSliceTokens, array_of(slices)});
              return {d_x, wants_d_weight ? slices.sum(0).t().to(filter.scalar_type()) : slices};
            }};
  })[0];
}

}  // namespace zerotrain
