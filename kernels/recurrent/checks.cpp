#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include "core/slice.h"
#include "kernels/autograd.h"
#include "kernels/recurrent/ops.h"
#include "kernels/recurrent/recurrence.h"
#include "kernels/recurrent/reference_ops.h"
#include "kernels/trial_operands.h"

namespace zerotrain {
namespace {

constexpr int64_t kKernelSizeInATrial = 4;
constexpr int64_t kGap = 24;  // between the rows of an operand that is part of a wider matrix

// Some positions reach back past the first token.
ShortConvolution short_convolution(Operands& operands, const Trial& trial, at::Tensor& positions) {
  positions = operands.integers(0, kKernelSizeInATrial + 1, trial.rows);
  return {trial.rows,
          trial.columns,
          kKernelSizeInATrial,
          positions.data_ptr<int64_t>(),
          array_of(operands.random(kKernelSizeInATrial * trial.columns, trial.dtype)),
          array_of(operands.random(trial.rows * (trial.columns + kGap), trial.dtype)),
          trial.columns + kGap,
          Activation::kSilu,
          array_of(operands.matrix())};
}

Tensors run_convolve(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  at::Tensor positions;
  ShortConvolution op = short_convolution(operands, trial, positions);
  kernels.convolve(op);
  op.out = array_of(operands.matrix());
  op.d_out = array_of(operands.matrix());
  op.bias = array_of(operands.random(trial.columns, trial.dtype));
  kernels.convolve(op);
  op.out = array_of(operands.matrix());
  op.d_out = {};
  op.function = Activation::kIdentity;
  kernels.convolve(op);
  return operands.all();
}

Tensors run_convolve_backward(const Kernels& kernels, const Trial& trial) {
  constexpr int64_t kSliceTokens = 2;
  Operands operands(trial);
  at::Tensor positions;
  const ShortConvolution op = short_convolution(operands, trial, positions);
  const int64_t sums = ceil_div(op.tokens, kSliceTokens) * op.kernel_size * op.channels;
  const at::Tensor d_weight_slices = operands.random(sums, DType::kFp32);
  for (const Array slices : {Array{}, array_of(d_weight_slices)})
    kernels.convolve_backward({op, array_of(operands.matrix()), kSliceTokens, slices});
  return operands.all();
}

Tensors run_gated_norm(const Kernels& kernels, const Trial& trial) {
  constexpr int64_t kGatedHeads = 3;
  constexpr int64_t kSliceTokens = 2;
  Operands operands(trial);
  const auto random = [&](int64_t count) { return array_of(operands.random(count, trial.dtype)); };
  const int64_t rows = kGatedHeads * trial.rows;
  const int64_t stride = kGatedHeads * trial.columns + kGap;
  const auto matrix = [&] { return random(rows * trial.columns); };
  const int64_t sums = ceil_div(trial.rows, kSliceTokens) * kGatedHeads * trial.columns;
  for (const bool gates_first : {false, true}) {
    GatedNorm op{{rows, trial.columns, false, 1e-2F, random(kGatedHeads * trial.columns)},
                 kGatedHeads,
                 matrix(),
                 {random(trial.rows * stride), stride},
                 matrix(),
                 gates_first};
    kernels.gated_norm(op);
    op.out = matrix();
    kernels.gated_norm_backward(
        {op, matrix(), matrix(), kSliceTokens, array_of(operands.random(sums, DType::kFp32))});
  }
  return operands.all();
}

// Up to three chunks, in which a second sequence may start anywhere. The first sequence goes on
// from a state when there is no backward, as in generation.
template <RecurrentRule Rule, int KeySize, int ValueSize>
Tensors run_rule(const Kernels& kernels, const Trial& trial) {
  const int64_t key_heads = 2 - trial.rows % 2;
  const RecurrentHeads heads{key_heads, (1 + trial.columns % 3) * key_heads, KeySize, ValueSize,
                             Rule};
  if (trial.misalignment != 0 || (!trial.device.is_cpu() && trial.dtype != DType::kBf16)) return {};
  Operands operands(trial);
  const int64_t tokens = 1 + trial.rows * trial.columns % 177;
  const auto random = [&](int64_t columns, DType dtype) {
    return operands.random(tokens * columns, dtype).view({tokens, columns}).clone();
  };
  const at::Tensor place = at::arange(tokens, at::dtype(at::kLong).device(trial.device));
  const int64_t second = 1 + trial.columns % tokens;
  RecurrentInputs inputs{random(heads.qkv_channels(), trial.dtype),
                         random(heads.value_heads, DType::kFp32).exp_().mul_(-0.02),
                         random(heads.value_heads, DType::kFp32),
                         at::where(place < second, place + 1, place - second)};
  if (Rule == RecurrentRule::kMamba) {
    inputs.strengths.exp_().mul_(0.02);
    inputs.skips = operands.random(heads.value_heads, DType::kFp32).clone();
  }
  const at::Tensor state = operands.random(heads.state_bytes() / 4, DType::kFp32, 0.1)
                               .view({-1, KeySize, ValueSize})
                               .clone();
  Tensors results = {recur(kernels, heads, inputs, state), state};

  const c10::AutoGradMode with_gradients(true);
  Tensors variables = inputs.variables();
  std::erase_if(variables, [](const at::Tensor& input) { return !input.defined(); });
  for (const at::Tensor& input : variables) input.requires_grad_();
  const at::Tensor out = recur(kernels, heads, inputs);
  run_backward({out}, {random(heads.value_channels(), trial.dtype)});
  results.push_back(out.detach());
  std::ranges::copy(inputs.qkv.grad().split_with_sizes(
                        {heads.key_channels(), heads.key_channels(), heads.value_channels()}, 1),
                    std::back_inserter(results));
  for (const at::Tensor& input : std::span(variables).subspan(1)) results.push_back(input.grad());
  for (at::Tensor& result : results) result = result.flatten();
  return results;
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

constexpr auto kConvolutionChecks = std::to_array<KernelCheck>({
    {"convolve", run_convolve, use_reference<&Kernels::convolve>, kSpecialized},
    {"convolve_backward", run_convolve_backward, use_reference<&Kernels::convolve_backward>,
     kSpecialized},
    {"gated_norm", run_gated_norm,
     use_reference<&Kernels::gated_norm, &Kernels::gated_norm_backward>, kSpecialized},
});

constexpr auto kDeltaRuleChecks = std::to_array<KernelCheck>({
    {.name = "delta_rule",
     .run = run_rule<RecurrentRule::kDelta, kDeltaHead, kDeltaHead>,
     .use_reference = use_reference<&Kernels::delta_rule, &Kernels::delta_rule_backward>,
     .chains_matmuls = true},
    {"invert_triangles", run_invert_triangles, use_reference<&Kernels::invert_triangles>},
});

constexpr auto kMambaChecks = std::to_array<KernelCheck>({
    {.name = "mamba_scan",
     .run = run_rule<RecurrentRule::kMamba, kMambaKey, kMambaValue>,
     .use_reference = use_reference<&Kernels::mamba_scan, &Kernels::mamba_scan_backward>,
     .chains_matmuls = true},
});

}  // namespace

std::span<const KernelCheck> convolution_kernel_checks() { return kConvolutionChecks; }
std::span<const KernelCheck> delta_rule_kernel_checks() { return kDeltaRuleChecks; }
std::span<const KernelCheck> mamba_kernel_checks() { return kMambaChecks; }

}  // namespace zerotrain
