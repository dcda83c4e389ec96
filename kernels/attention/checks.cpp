#include "kernels/attention/ops.h"
#include "kernels/attention/reference_ops.h"
#include "kernels/trial_operands.h"

namespace zerotrain {
namespace {

// Runs `use` on a plain operation, and on one with soft-capping, a window, dropout and several
// sequences. Some keys come after every query, as padding does.
Tensors with_attention_weights(const Trial& trial,
                               const std::function<void(Operands&, const AttentionWeights&)>& use) {
  constexpr int64_t kHeadsInATrial = 6;
  Operands operands(trial);
  const int64_t queries = std::min(trial.rows, trial.columns);
  const int64_t rows = queries * kHeadsInATrial;
  const at::Tensor positions = operands.integers(0, trial.columns, queries).to(at::kInt);
  const at::Tensor row_keys = operands.integers(0, int64_t{1} << 40, queries);
  for (const bool is_plain : {true, false}) {
    AttentionWeights op{
        .queries = queries,
        .keys = trial.columns,
        .heads = kHeadsInATrial,
        .kv_heads = 2,
        .own_key = std::max<int64_t>(trial.columns - queries - 3, 0),
        .scores = {.scale = 0.75F},
        .dots = array_of(operands.random(rows * trial.columns, DType::kFp32, is_plain ? 1 : 4)),
        .weights = array_of(operands.random(rows * trial.columns, trial.dtype)),
        .log_sum_exps = operands.random(rows, DType::kFp32).abs_().add_(2).data_ptr<float>()};
    if (!is_plain) {
      op.positions = positions.data_ptr<int32_t>();
      op.scores.softcap = 2;
      op.scores.window = 1 + trial.columns / 2;
      op.dropout = {row_keys.data_ptr<int64_t>(), 0x9E3779B9, 0x50000000, 1.5F, /*first=*/11};
    }
    use(operands, op);
  }
  return operands.all();
}

Tensors run_attention_weights(const Kernels& kernels, const Trial& trial) {
  return with_attention_weights(trial, [&](Operands& /*operands*/, const AttentionWeights& op) {
    kernels.attention_weights(op);
  });
}

Tensors run_attention_weights_backward(const Kernels& kernels, const Trial& trial) {
  return with_attention_weights(trial, [&](Operands& operands, const AttentionWeights& op) {
    const int64_t head_size = 1 + (trial.columns - 1) % 320;
    const auto rows_of = [&](int64_t columns, DType dtype, double scale = 1) {
      return array_of(operands.random(op.queries * op.heads * columns, dtype, scale));
    };
    kernels.attention_weights_backward({op, head_size, rows_of(head_size, trial.dtype, 0.25),
                                        rows_of(head_size, trial.dtype, 0.25),
                                        rows_of(op.keys, DType::kFp32),
                                        rows_of(op.keys, trial.dtype)});
  });
}

constexpr auto kAttentionChecks = std::to_array<KernelCheck>({
    {"attention_weights", run_attention_weights, use_reference<&Kernels::attention_weights>,
     kSpecialized},
    {"attention_weights_backward", run_attention_weights_backward,
     use_reference<&Kernels::attention_weights_backward>, kSpecialized},
});

}  // namespace

std::span<const KernelCheck> attention_kernel_checks() { return kAttentionChecks; }

}  // namespace zerotrain
