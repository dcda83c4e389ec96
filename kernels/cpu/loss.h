// CPU kernels for losses. A row of logits stays in cache between its passes.
#pragma once

#include "kernels/cpu/parallel.h"

namespace zerotrain::ZEROTRAIN_ISA {

inline void softmax_gradient_of_row(const SoftmaxGradient& op, int64_t row) {
  const Array logits = advance(op.logits, row * op.columns);
  const float row_log_sum_exp = op.log_sum_exps[row];
  const int64_t target = op.targets[row];
  const bool has_target = target >= 0 && target < op.columns;
  const Floats target_logit = has_target ? load(logits, target, 1) : Floats{};
  const float scale = op.row_scales != nullptr ? op.scale * op.row_scales[row] : op.scale;
  for_each_vector(0, op.columns, [=](int64_t i, int64_t n) {
    store(logits, i, scale * exp(load(logits, i, n) - row_log_sum_exp), n);
  });
  if (has_target) store(logits, target, scale * (exp(target_logit - row_log_sum_exp) - 1.0F), 1);
}

inline void log_sum_exp(const LogSumExp& op) {
  parallel_rows(op.rows, op.columns, [&](int64_t row) {
    const Array logits = advance(op.logits, row * op.columns);
    Floats most = splat(-kInfinity);
    for_each_vector(0, op.columns, [&](int64_t i, int64_t n) {
      most = larger(first_lanes(load(logits, i, n), n, -kInfinity), most);
    });
    const float shift = max_of_lanes(most);
    Floats sum{};
    for_each_vector(0, op.columns, [&](int64_t i, int64_t n) {
      sum += first_lanes(exp(load(logits, i, n) - shift), n, 0);
    });
    op.log_sum_exps[row] = shift + __builtin_logf(sum_of_lanes(sum));

    const int64_t target = op.targets[row];
    op.target_logits[row] = target >= 0 && target < op.columns ? load(logits, target, 1)[0] : 0;
    if (op.writes_gradient)
      softmax_gradient_of_row(
          {op.rows, op.columns, op.logits, op.targets, op.log_sum_exps, op.scale}, row);
  });
}

inline void softmax_gradient(const SoftmaxGradient& op) {
  parallel_rows(op.rows, op.columns, [&](int64_t row) { softmax_gradient_of_row(op, row); });
}

inline void divergence(const Divergence& op) {
  parallel_rows(op.rows, op.columns, [&](int64_t row) {
    const Array logits = advance(op.student, row * op.student_stride);
    const auto for_each_pair = [&](auto visit) {
      const Array theirs = advance(op.teacher, row * op.teacher_stride);
      const float own_shift = op.student_log_sum_exps[row];
      const float their_shift = op.teacher_log_sum_exps[row];
      for_each_vector(0, op.columns, [&](int64_t i, int64_t n) {
        visit(i, n, load(logits, i, n) - own_shift, load(theirs, i, n) - their_shift);
      });
    };
    if (!op.sums_are_given) {
      Floats sum{};
      for_each_pair([&](int64_t /*i*/, int64_t n, Floats student, Floats teacher) {
        sum += first_lanes((op.reverse ? exp(student) : -exp(teacher)) * (student - teacher), n, 0);
      });
      op.sums[row] = sum_of_lanes(sum);
    }
    if (!op.writes_gradient) return;
    for_each_pair([&, sum = op.sums[row]](int64_t i, int64_t n, Floats student, Floats teacher) {
      const Floats gradient =
          op.reverse ? exp(student) * (student - teacher - sum) : exp(student) - exp(teacher);
      store(logits, i, op.scale * gradient, n);
    });
  });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
