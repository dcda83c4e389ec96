#include "kernels/chunk_losses.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "kernels/array.h"

namespace zerotrain {
namespace {

// With a `gradient_scale`, which needs the whole vocabulary, the logits become the cross-entropy's
// gradient.
RowSummary summarise_and_write(const Kernels& kernels, const LogitChunk& chunk,
                               std::optional<double> gradient_scale) {
  const at::Tensor& logits = chunk.logits;
  const at::Tensor both = logits.new_empty({2, logits.size(0)}, at::kFloat);
  kernels.log_sum_exp({.rows = logits.size(0),
                       .columns = logits.size(1),
                       .logits = array_of(logits),
                       .targets = chunk.targets.data_ptr<int64_t>(),
                       .log_sum_exps = both[0].data_ptr<float>(),
                       .target_logits = both[1].data_ptr<float>(),
                       .writes_gradient = gradient_scale.has_value(),
                       .scale = static_cast<float>(gradient_scale.value_or(1))});
  if (!chunk.gather_parts) return {both[0], both[1]};
  const at::Tensor parts = chunk.gather_parts(both);
  return {parts.select(1, 0).logsumexp(0), parts.select(1, 1).sum(0)};
}

SoftmaxGradient cross_entropy_gradient(const LogitChunk& chunk, const at::Tensor& log_sum_exps) {
  return {.rows = chunk.logits.size(0),
          .columns = chunk.logits.size(1),
          .logits = array_of(chunk.logits),
          .targets = chunk.targets.data_ptr<int64_t>(),
          .log_sum_exps = log_sum_exps.data_ptr<float>(),
          .scale = static_cast<float>(chunk.gradient_scale.value_or(1))};
}

void fill_columns_from(const at::Tensor& matrix, int64_t first, double value) {
  if (first < matrix.size(1)) matrix.slice(1, first).fill_(value);
}

}  // namespace

RowSummary summarise(const Kernels& kernels, const LogitChunk& chunk) {
  return summarise_and_write(kernels, chunk, std::nullopt);
}

void write_gradient(const Kernels& kernels, const LogitChunk& chunk, const at::Tensor& log_sum_exps,
                    const at::Tensor& slopes) {
  SoftmaxGradient gradient = cross_entropy_gradient(chunk, log_sum_exps);
  gradient.scale = -gradient.scale;
  gradient.row_scales = slopes.data_ptr<float>();
  kernels.softmax_gradient(gradient);
}

at::Tensor cross_entropy(const Kernels& kernels, const LogitChunk& chunk) {
  const auto [log_sum_exps, target_logits] =
      summarise_and_write(kernels, chunk, chunk.gather_parts ? std::nullopt : chunk.gradient_scale);
  if (chunk.gradient_scale && chunk.gather_parts)
    kernels.softmax_gradient(cross_entropy_gradient(chunk, log_sum_exps));
  return (log_sum_exps - target_logits).sum();
}

at::Tensor loss_of_targets(const Kernels& kernels, const LogitChunk& chunk,
                           const std::function<TargetTerms(const at::Tensor&)>& of) {
  const RowSummary rows = summarise(kernels, chunk);
  const TargetTerms loss = of(rows.log_probabilities());
  if (chunk.gradient_scale)
    write_gradient(kernels, chunk, rows.log_sum_exps, loss.slopes.contiguous());
  return loss.terms.sum();
}

at::Tensor divergence_from(const Kernels& kernels, const LogitChunk& chunk,
                           const at::Tensor& teacher, int64_t vocabulary, bool reverse) {
  const at::Tensor& student = chunk.logits;
  const int64_t columns =
      std::clamp<int64_t>(vocabulary - chunk.tokens.begin, 0, chunk.tokens.size());
  fill_columns_from(student, columns, -INFINITY);
  fill_columns_from(teacher, vocabulary, -INFINITY);
  const at::Tensor own_shifts = summarise(kernels, chunk).log_sum_exps;
  const at::Tensor their_shifts = summarise(kernels, {teacher, chunk.targets}).log_sum_exps;
  at::Tensor sums = own_shifts.new_empty(own_shifts.sizes());
  // The reverse KL's gradient depends on the sums of all ranks.
  const bool waits = reverse && chunk.gather_parts && chunk.gradient_scale;
  Divergence op{.rows = student.size(0),
                .columns = columns,
                .student = array_of(student),
                .student_stride = student.size(1),
                .teacher = array_of(teacher.flatten().slice(0, chunk.tokens.begin)),
                .teacher_stride = teacher.size(1),
                .student_log_sum_exps = own_shifts.data_ptr<float>(),
                .teacher_log_sum_exps = their_shifts.data_ptr<float>(),
                .reverse = reverse,
                .sums = sums.data_ptr<float>(),
                .writes_gradient = chunk.gradient_scale && !waits,
                .scale = static_cast<float>(chunk.gradient_scale.value_or(1))};
  kernels.divergence(op);
  if (chunk.gather_parts) sums.copy_(chunk.gather_parts(sums).sum(0));
  if (waits) {
    op.sums_are_given = op.writes_gradient = true;
    kernels.divergence(op);
  }
  if (chunk.gradient_scale) fill_columns_from(student, columns, 0);
  return sums.sum();
}

at::Tensor count_argmax(const LogitChunk& chunk) {
  const auto [greatest, ids] = chunk.logits.max(1);
  const at::Tensor hits = ids.eq(chunk.targets).to(at::kFloat);
  if (!chunk.gather_parts) return hits.sum();
  const at::Tensor parts = chunk.gather_parts(at::stack({greatest.to(at::kFloat), hits}));
  return parts.select(1, 1).gather(0, parts.select(1, 0).argmax(0, /*keepdim=*/true)).sum();
}

}  // namespace zerotrain
