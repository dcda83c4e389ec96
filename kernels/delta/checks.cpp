#include "core/slice.h"
#include "kernels/delta/ops.h"
#include "kernels/delta/reference_ops.h"
#include "kernels/trial_operands.h"

namespace zerotrain {
namespace {

constexpr int64_t kKernelSizeInATrial = 4;

// Some positions reach back past the first token.
ShortConvolution short_convolution(Operands& operands, const Trial& trial, at::Tensor& positions) {
  positions = operands.integers(0, kKernelSizeInATrial + 1, trial.rows);
  return {trial.rows,
          trial.columns,
          kKernelSizeInATrial,
          positions.data_ptr<int64_t>(),
          array_of(operands.random(kKernelSizeInATrial * trial.columns, trial.dtype)),
          array_of(operands.matrix()),
          array_of(operands.matrix())};
}

}  // namespace

Tensors run_convolve(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  at::Tensor positions;
  kernels.convolve(short_convolution(operands, trial, positions));
  return operands.all();
}

Tensors run_convolve_backward(const Kernels& kernels, const Trial& trial) {
  constexpr int64_t kSliceTokens = 2;
  Operands operands(trial);
  at::Tensor positions;
  const ShortConvolution op = short_convolution(operands, trial, positions);
  const int64_t sums = ceil_div(op.tokens, kSliceTokens) * op.kernel_size * op.channels;
  for (const Array slices : {Array{}, array_of(operands.random(sums, DType::kFp32))})
    kernels.convolve_backward({op, array_of(operands.matrix()), kSliceTokens, slices});
  return operands.all();
}

Tensors run_invert_triangles(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const int64_t size = 1 + trial.columns % 73;
  const auto matrices = [&] {
    return array_of(operands.random(trial.rows * size * size, DType::kFp32, 0.1));
  };
  kernels.invert_triangles({trial.rows, size, matrices(), matrices()});
  return operands.all();
}

}  // namespace zerotrain
