#include "kernels/recurrent/gated_norm.h"

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/norm.h"
#include "kernels/recurrent/ops.h"

namespace zerotrain {

at::Tensor gated_norm(const Kernels& kernels, const at::Tensor& x, const at::Tensor& gate,
                      const at::Tensor& weight, const GatedNormSettings& settings) {
  const at::Tensor gradient_buffer = gradient_buffer_of(weight);
  return record({x, gate, weight}, [&]() -> Recorded {
    const at::Tensor input = x.contiguous();
    const int64_t size = settings.head_size;
    const int64_t rows = x.numel() / size;
    const auto operation = [=, gates = gate.detach()](const at::Tensor& out) {
      return GatedNorm{{rows, size, false, static_cast<float>(settings.epsilon), array_of(weight)},
                       input.size(1) / size,
                       array_of(input),
                       {array_of(gates[0]), gates.stride(0)},
                       array_of(out),
                       settings.gates_first};
    };
    const at::Tensor out = x.new_empty(x.sizes());
    kernels.gated_norm(operation(out));
    return {{out}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor d_x = input.new_empty(input.sizes());
              const at::Tensor d_gate = input.new_empty(input.sizes());
              const at::Tensor d_out = gradients[0].contiguous();
              const GatedNorm op = operation(d_out);
              // Enough slices to fill a GPU, but few enough that summing them is cheap.
              const int64_t slice_tokens =
                  std::max<int64_t>(8, ceil_div(rows, weight.is_cpu() ? 512 : 8192));
              const SlicedSum d_weight(gradient_buffer, ceil_div(input.size(0), slice_tokens) *
                                                            (op.gates_first ? 1 : op.heads));
              kernels.gated_norm_backward(
                  {op, array_of(d_x), array_of(d_gate), slice_tokens, array_of(d_weight.slices())});
              d_weight.add_to_gradient_buffer(kernels);
              return {d_x, d_gate};
            }};
  })[0];
}

}  // namespace zerotrain
