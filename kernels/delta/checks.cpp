#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include "core/slice.h"
#include "kernels/autograd.h"
#include "kernels/delta/delta_rule.h"
#include "kernels/delta/ops.h"
#include "kernels/delta/reference_ops.h"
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
  kernels.convolve(op);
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

Tensors run_gated_norm(const Kernels& kernels, const Trial& trial) {
  constexpr int64_t kGatedHeads = 3;
  constexpr int64_t kSliceRows = 2;
  Operands operands(trial);
  const auto random = [&](int64_t count) { return array_of(operands.random(count, trial.dtype)); };
  const int64_t rows = kGatedHeads * trial.rows;
  const int64_t stride = kGatedHeads * trial.columns + kGap;
  const auto matrix = [&] { return random(rows * trial.columns); };
  GatedNorm op{{rows, trial.columns, false, 1e-2F, random(trial.columns)},
               kGatedHeads,
               matrix(),
               {random(trial.rows * stride), stride},
               matrix()};
  kernels.gated_norm(op);
  op.out = matrix();
  const int64_t sums = ceil_div(rows, kSliceRows) * trial.columns;
  kernels.gated_norm_backward(
      {op, matrix(), matrix(), kSliceRows, array_of(operands.random(sums, DType::kFp32))});
  return operands.all();
}

// Up to three chunks, in which a second sequence may start anywhere. The first sequence goes on
// from a state when there is no backward, as in generation.
Tensors run_delta_rule(const Kernels& kernels, const Trial& trial) {
  const int64_t key_heads = 2 - trial.rows % 2;
  const DeltaHeads heads{key_heads, (1 + trial.columns % 3) * key_heads, kDeltaHead, kDeltaHead};
  if (trial.misalignment != 0 || (!trial.device.is_cpu() && trial.dtype != DType::kBf16)) return {};
  Operands operands(trial);
  const int64_t tokens = 1 + trial.rows * trial.columns % 177;
  const auto random = [&](int64_t columns, DType dtype) {
    return operands.random(tokens * columns, dtype).view({tokens, columns}).clone();
  };
  const at::Tensor place = at::arange(tokens, at::dtype(at::kLong).device(trial.device));
  const int64_t second = 1 + trial.columns % tokens;
  const DeltaInputs inputs{random(heads.qkv_channels(), trial.dtype),
                           random(heads.value_heads, DType::kFp32).exp_().mul_(-0.02),
                           random(heads.value_heads, DType::kFp32),
                           at::where(place < second, place + 1, place - second)};
  at::Tensor state = operands.random(heads.state_bytes() / 4, DType::kFp32, 0.1)
                         .view({-1, kDeltaHead, kDeltaHead})
                         .clone();
  const at::Tensor generated = delta_rule(kernels, heads, inputs, &state);

  const c10::AutoGradMode with_gradients(true);
  for (const at::Tensor& input : {inputs.qkv, inputs.log_decays, inputs.strength_logits})
    input.requires_grad_();
  const at::Tensor out = delta_rule(kernels, heads, inputs);
  run_backward({out}, {random(heads.value_channels(), trial.dtype)});
  Tensors results = inputs.qkv.grad().split_with_sizes(
      {heads.key_channels(), heads.key_channels(), heads.value_channels()}, 1);
  results.insert(results.end(), {inputs.log_decays.grad(), inputs.strength_logits.grad(),
                                 out.detach(), generated, state});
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

constexpr auto kDeltaNetChecks = std::to_array<KernelCheck>({
    {"convolve", run_convolve, use_reference<&Kernels::convolve>, kSpecialized},
    {"convolve_backward", run_convolve_backward, use_reference<&Kernels::convolve_backward>,
     kSpecialized},
    {"gated_norm", run_gated_norm,
     use_reference<&Kernels::gated_norm, &Kernels::gated_norm_backward>, kSpecialized},
    {.name = "delta_rule",
     .run = run_delta_rule,
     .use_reference = use_reference<&Kernels::delta_rule, &Kernels::delta_rule_backward>,
     .chains_matmuls = true},
    {"invert_triangles", run_invert_triangles, use_reference<&Kernels::invert_triangles>},
});

}  // namespace

std::span<const KernelCheck> delta_net_kernel_checks() { return kDeltaNetChecks; }

}  // namespace zerotrain
