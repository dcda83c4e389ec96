#include <ATen/ops/arange.h>

#include "kernels/decoding/ops.h"
#include "kernels/decoding/reference_ops.h"
#include "kernels/trial_operands.h"

namespace zerotrain {
namespace {

// Plain attention, and attention with a window, soft-capping and sinks. Some splits get no keys.
Tensors run_paged_attention(const Kernels& kernels, const Trial& trial) {
  constexpr int64_t kPagesInATrial = 4;
  constexpr int64_t kKeyValueHeads = 2;
  constexpr int64_t kSplits = 3;
  Operands operands(trial);
  Operands workspace(trial);
  const int64_t tokens = std::min<int64_t>(trial.rows, 3);
  const int64_t size = 1 + (trial.columns - 1) % kWidestPagedHead;
  const int64_t rows = kPagesInATrial * kPageTokens;
  const at::Tensor positions = operands.integers(0, rows - kPageTokens, tokens);
  const at::Tensor first_pages = operands.integers(0, 2, tokens);
  const at::Tensor pages = operands.integers(0, kPagesInATrial, kPagesInATrial);
  for (const bool is_plain : {true, false}) {
    const int64_t heads = kKeyValueHeads * (is_plain ? 2 : 5);
    const int64_t stride = (heads + 1) * size;
    const auto random = [&](int64_t count) {
      return array_of(operands.random(count, trial.dtype));
    };
    const float scale = 1 / std::sqrt(static_cast<float>(size));
    kernels.paged_attention(
        {.tokens = tokens,
         .heads = heads,
         .kv_heads = kKeyValueHeads,
         .head_size = size,
         .scores = is_plain ? AttentionScores{scale} : AttentionScores{2 * scale, 1.5F, 19},
         .queries = {random(tokens * stride), stride},
         .sinks = is_plain ? Array{} : random(heads),
         .cache = random(rows * 2 * kKeyValueHeads * size),
         .cache_rows = rows,
         .positions = positions.data_ptr<int64_t>(),
         .first_pages = first_pages.data_ptr<int64_t>(),
         .pages = pages.data_ptr<int64_t>(),
         .page_count = kPagesInATrial,
         .out = random(tokens * heads * size),
         .splits = kSplits,
         .split_outs = array_of(workspace.random(tokens * heads * kSplits * size, DType::kFp32)),
         .split_log_sum_exps =
             workspace.random(tokens * heads * kSplits, DType::kFp32).data_ptr<float>()});
  }
  return operands.all();
}

Tensors run_recurrent_step(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  RecurrentStep op{.sequences = std::min<int64_t>(trial.rows, 3),
                   .key_heads = 2,
                   .value_heads = 4,
                   .key_size = 1 + trial.columns % 37,
                   .value_size = 1 + (trial.columns - 1) % 300};
  const int64_t values = op.value_heads * op.value_size;
  const auto of_heads = [&] {
    return operands.random(op.sequences * op.value_heads, DType::kFp32);
  };
  const at::Tensor slots = at::arange(op.sequences, 0, -1, at::kLong).to(trial.device);
  op.qkv = array_of(
      operands.random(op.sequences * (2 * op.key_heads * op.key_size + values), trial.dtype));
  op.log_decays = of_heads().abs_().neg_().data_ptr<float>();
  op.strengths = of_heads().mul_(0.1).data_ptr<float>();
  op.slots = slots.data_ptr<int64_t>();
  op.slot_count = op.sequences + 1;
  op.states = array_of(operands.random(op.slot_count * values * op.key_size, DType::kFp32));
  op.out = array_of(operands.random(op.sequences * values, trial.dtype));
  kernels.recurrent_step(op);
  op.skips = operands.random(op.value_heads, DType::kFp32).data_ptr<float>();
  op.out = array_of(operands.random(op.sequences * values, trial.dtype));
  kernels.recurrent_step(op);
  return operands.all();
}

Tensors run_sample_tokens(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor scores = operands.random(trial.rows * trial.columns, DType::kFp32);
  const at::Tensor floors = scores.view({trial.rows, -1}).select(1, 0).contiguous();
  const at::Tensor keys = operands.integers(0, INT64_MAX, trial.rows);
  Tensors results;
  for (const auto& [has_floors, top_p, min_p] :
       {std::tuple(false, 1.0F, 0.0F), {true, 0.3F, 0.0F}, {false, 0.9F, 0.2F}}) {
    const at::Tensor tokens = keys.new_empty({trial.rows});
    kernels.sample_tokens({trial.rows, trial.columns, array_of(scores),
                           has_floors ? floors.data_ptr<float>() : nullptr, 0.8F, top_p, min_p,
                           keys.data_ptr<int64_t>(), tokens.data_ptr<int64_t>()});
    results.push_back(tokens.to(at::kFloat));
  }
  return results;
}

// With those of `start_up_trials`, these give each size of head that has a form of its own.
constexpr std::array<int64_t, 2> kOtherHeadSizes = {64, 256};
constexpr auto kDecodingChecks = std::to_array<KernelCheck>({
    {"paged_attention", run_paged_attention, use_reference<&Kernels::paged_attention>, kSpecialized,
     kOtherHeadSizes},
    {"recurrent_step", run_recurrent_step, use_reference<&Kernels::recurrent_step>},
    {"sample_tokens", run_sample_tokens, use_reference<&Kernels::sample_tokens>},
});

}  // namespace

std::span<const KernelCheck> decoding_kernel_checks() { return kDecodingChecks; }

}  // namespace zerotrain
