#include "kernels/activation.h"

#include "kernels/array.h"
#include "kernels/autograd.h"

namespace zerotrain {

at::Tensor activate(const Kernels& kernels, const at::Tensor& x, Activation function, bool gated) {
  return record({x}, [&]() -> Recorded {
    const at::Tensor input = x.contiguous();
    const auto operation = [=](const at::Tensor& out) {
      return ActivationForward{out.size(0), out.size(1),     function,
                               gated,       array_of(input), array_of(out)};
    };
    const at::Tensor out = x.new_empty({x.size(0), x.size(1) / (gated ? 2 : 1)});
    kernels.activation_forward(operation(out));
    return {{out}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor d_out = gradients[0].contiguous();
              const at::Tensor d_x = input.new_empty(input.sizes());
              kernels.activation_backward({operation(d_out), array_of(d_x)});
              return {d_x};
            }};
  })[0];
}

}  // namespace zerotrain
