#include <ATen/ops/allclose.h>
#include <ATen/ops/arange.h>

#include <array>

#include "core/slice.h"
#include "kernels/fp8/reference_ops.h"
#include "kernels/fp8/rows.h"
#include "kernels/trial_operands.h"

namespace zerotrain {
namespace {

// A trial's operands, with results in FP8. Their codes lie in an array of floats, for its margins.
class Fp8Operands : public Operands {
 public:
  using Operands::Operands;

  Fp8Rows result(int64_t rows, int64_t columns) {
    const at::Tensor codes = random(rows * columns / 4, DType::kFp32).view(at::kFloat8_e4m3fn);
    return {codes.view({rows, columns}), random(rows, DType::kFp32).view({rows, 1})};
  }

  // All arrays byte by byte, for results that must be exact.
  Tensors all_bytes() const {
    Tensors bytes = all();
    for (at::Tensor& tensor : bytes) tensor = tensor.cpu().view(at::kByte).to(at::kFloat);
    return bytes;
  }
};

// The factor puts the steps between subnormal codes below the comparison's absolute tolerance.
at::Tensor comparable(const Fp8Rows& rows) {
  return (rows.codes.cpu().to(at::kFloat) * rows.scales.cpu()).flatten() * 0x1p-6;
}

// The rows' sizes are far apart. The first row is zero, and the others have subnormal codes.
at::Tensor uneven_rows(Operands& operands, const Trial& trial) {
  const at::Tensor x = operands.matrix().view({trial.rows, trial.columns});
  const at::Tensor sizes = at::arange(trial.rows, at::kFloat).remainder(19).pow(8);
  return x.copy_(x.cpu().to(at::kFloat).pow(3) * sizes.unsqueeze(1));
}

Tensors run_quantize_rows(const Kernels& kernels, const Trial& trial) {
  Fp8Operands operands(trial);
  const at::Tensor x = uneven_rows(operands, trial);
  kernels.quantize_rows({trial.rows, trial.columns, array_of(x),
                         operands.result(trial.rows, trial.columns).as_output()});
  return operands.all_bytes();
}

Tensors run_transpose_fp8(const Kernels& kernels, const Trial& trial) {
  Fp8Operands operands(trial);
  const Fp8Rows x = to_fp8(reference_kernels(), uneven_rows(operands, trial));
  const at::Tensor greatest = x.scales.amax();
  for (const ScaleShare share :
       {ScaleShare::kWhole, ScaleShare::kLowerHalf, ScaleShare::kUpperHalf}) {
    kernels.transpose_fp8(
        {trial.rows, trial.columns, x.as_output().codes, array_of(x.scales), array_of(greatest),
         share, operands.result(trial.columns, round_up(trial.rows, kFp8Alignment)).as_output()});
  }
  return operands.all_bytes();
}

Tensors run_norm_to_fp8(const Kernels& kernels, const Trial& trial) {
  Fp8Operands operands(trial);
  Tensors results;
  for (const bool adds : {false, true}) {
    const at::Tensor weight = operands.random(trial.columns, trial.dtype);
    const at::Tensor out = operands.matrix();
    const Fp8Rows rows = operands.result(trial.rows, trial.columns);
    const NormForward forward{.norm = {trial.rows, trial.columns, false, 0.1F, array_of(weight)},
                              .x = array_of(operands.matrix()),
                              .addend = adds ? array_of(operands.matrix()) : Array{},
                              .sum = adds ? array_of(operands.matrix()) : Array{},
                              .out = array_of(out)};
    kernels.norm_to_fp8({forward, rows.as_output()});
    results.insert(results.end(), {out, comparable(rows)});
  }
  return results;
}

template <bool IsBackward>
Tensors run_activation_to_fp8(const Kernels& kernels, const Trial& trial) {
  Fp8Operands operands(trial);
  Tensors results;
  for (const Activation function : {Activation::kSilu, Activation::kGeluTanh}) {
    const at::Tensor x = operands.random(2 * trial.rows * trial.columns, trial.dtype);
    const at::Tensor d_out = IsBackward ? operands.matrix() : at::Tensor();
    const ActivationForward op{trial.rows, trial.columns, function,
                               true,       array_of(x),   array_of(d_out)};
    const Fp8Rows rows = operands.result(trial.rows, trial.columns * (IsBackward ? 2 : 1));
    IsBackward ? kernels.activation_backward_to_fp8({op, rows.as_output()})
               : kernels.activation_to_fp8({op, rows.as_output()});
    results.push_back(comparable(rows));
  }
  return results;
}

// A row for a warp, and one for a block.
constexpr std::array<int64_t, 2> kFp8Columns = {272, 4112};
// The second row is too long for a block's shared memory.
constexpr std::array<int64_t, 2> kActivatedColumns = {272, 20496};
// A value that is computed a little differently may round to the neighbouring code.
constexpr double kOneCode = 0x1p-3;

constexpr KernelCheck fp8_check(const char* name, Tensors (*run)(const Kernels&, const Trial&),
                                double least_tolerance = 0,
                                std::span<const int64_t> columns = kFp8Columns) {
  return {.name = name,
          .run = run,
          .use_reference = add_reference_ops_for_fp8,
          .more_columns = columns,
          .needs_aligned_bf16 = true,
          .least_tolerance = least_tolerance};
}

constexpr std::array kFp8Checks = {
    fp8_check("quantize_rows", run_quantize_rows), fp8_check("transpose_fp8", run_transpose_fp8),
    fp8_check("norm_to_fp8", run_norm_to_fp8, kOneCode),
    fp8_check("activation_to_fp8", run_activation_to_fp8<false>, kOneCode, kActivatedColumns),
    fp8_check("activation_backward_to_fp8", run_activation_to_fp8<true>, kOneCode,
              kActivatedColumns)};

}  // namespace

std::span<const KernelCheck> fp8_kernel_checks() { return kFp8Checks; }

std::optional<std::string> fault_of_fp8_matmul(const Kernels& kernels, at::Device gpu) {
  return fault_in([&]() -> std::optional<std::string> {
    Operands operands({gpu, DType::kBf16});
    const auto matrix = [&](int64_t rows) {
      const at::Tensor x = operands.random(rows * 64, DType::kBf16).view({rows, 64});
      return to_fp8(kernels, x * operands.random(rows, DType::kBf16).unsqueeze(1));
    };
    const Fp8Rows a = matrix(19);
    const Fp8Rows b = matrix(48);
    const at::Tensor bias = operands.random(48, DType::kBf16);
    const auto on_host = [](const Fp8Rows& x) {
      return x.codes.cpu().to(at::kFloat) * x.scales.cpu();
    };
    const at::Tensor exact = on_host(a).mm(on_host(b).t());
    const auto is_near = [](const at::Tensor& got, const at::Tensor& want) {
      return at::allclose(got.cpu().to(at::kFloat), want, 0x1p-6, 0.1);
    };
    if (is_near(fp8_matmul(a, b, {.bias = bias, .sums_fast = true}), exact + bias.cpu()) &&
        is_near(fp8_matmul(a, b), exact))
      return {};
    return "it gives wrong answers";
  });
}

}  // namespace zerotrain
