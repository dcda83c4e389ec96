#include "kernels/dropout.h"

#include "kernels/array.h"
#include "kernels/autograd.h"

namespace zerotrain {

DropoutMask Dropout::mask() const {
  if (rate == 0) return {};
  return {.row_keys = row_keys.data_ptr<int64_t>(),
          .key = static_cast<uint32_t>(key),
          .threshold = static_cast<uint32_t>(rate * 0x1p32),
          .scale = static_cast<float>(1 / (1 - rate)),
          .first = first};
}

at::Tensor drop(const Kernels& kernels, const at::Tensor& x, const Dropout& dropout) {
  if (!dropout || x.numel() == 0) return x;
  const auto dropped = [kernel = kernels.drop_elements, dropout](const Tensors& one) -> Tensors {
    const at::Tensor input = one[0].contiguous();
    const at::Tensor out = input.new_empty(input.sizes());
    kernel({input.size(0), input.size(1), dropout.mask(), array_of(input), array_of(out)});
    return {out};
  };
  return record({x}, [&]() -> Recorded { return {dropped({x}), dropped}; })[0];
}

}  // namespace zerotrain
