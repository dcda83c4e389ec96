#include "kernels/rotary.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "kernels/array.h"
#include "kernels/autograd.h"

namespace zerotrain {

at::Tensor rotary_table(const std::vector<float>& frequencies, double amplitude,
                        const at::Tensor& positions) {
  const at::Tensor rates =
      sent_to(positions.device(), at::tensor(at::ArrayRef<float>(frequencies)));
  const at::Tensor angles = positions.to(at::kFloat).outer(rates);
  return at::stack({angles.cos(), angles.sin()}).mul_(amplitude);
}

at::Tensor rotate_in_place(const Kernels& kernels, const at::Tensor& x, int64_t heads,
                           const at::Tensor& table) {
  const auto turn = [=](const at::Tensor& values, float direction) {
    at::Tensor turned = values.detach().contiguous();
    kernels.rotate({.tokens = turned.size(0),
                    .columns = turned.size(1) * turned.size(2),
                    .heads = heads,
                    .head_size = turned.size(2),
                    .frequencies = table.size(2),
                    .x = array_of(turned),
                    .cosines = array_of(table[0]),
                    .sines = array_of(table[1]),
                    .direction = direction});
    return turned;
  };
  return record({x}, [&]() -> Recorded {
    return {{turn(x, 1)},
            [turn](const Tensors& gradients) -> Tensors { return {turn(gradients[0], -1)}; }};
  })[0];
}

}  // namespace zerotrain
