// The losses that a language model's head can apply to one chunk of logits at a time.
#pragma once

#include <functional>

#include "core/slice.h"
#include "device/aten.h"
#include "kernels/ops.h"

namespace zerotrain {

// Gathers a tensor from each rank and stacks them. It is needed when the ranks hold different parts
// of the vocabulary.
using GatherParts = std::function<at::Tensor(const at::Tensor&)>;

struct LogitChunk {
  // This chunk's part of a tensor that has a row for each target.
  at::Tensor rows_of(const at::Tensor& all) const {
    return all.narrow(0, first_row, logits.size(0));
  }

  at::Tensor logits;   // [rows, this rank's vocabulary]; it may end in padding, at minus infinity
  at::Tensor targets;  // as columns; one that is outside them is on another rank
  // If set, the loss overwrites the logits with this multiple of its gradient.
  std::optional<double> gradient_scale;
  GatherParts gather_parts;  // null if this rank has the whole vocabulary
  int64_t first_row = 0;     // among all targets
  Range tokens;              // those of the columns, without the padding
};

// Each of these losses returns its sum over the rows, as an fp32 scalar.
using ChunkLoss = std::function<at::Tensor(const Kernels& kernels, const LogitChunk& chunk)>;

at::Tensor cross_entropy(const Kernels& kernels, const LogitChunk& chunk);

// A loss with a term for each target, and each term's derivative by its target's log-probability.
struct TargetTerms {
  at::Tensor terms;
  at::Tensor slopes;
};
at::Tensor loss_of_targets(
    const Kernels& kernels, const LogitChunk& chunk,
    const std::function<TargetTerms(const at::Tensor& log_probabilities)>& of);

// KL(teacher || student), or the `reverse`, between their distributions over the first `vocabulary`
// tokens. `teacher` has fp32 logits for all of its tokens, and may be overwritten.
at::Tensor divergence_from(const Kernels& kernels, const LogitChunk& chunk,
                           const at::Tensor& teacher, int64_t vocabulary, bool reverse);

// Counts the rows whose argmax is the target. Among equal logits, the first is the argmax.
at::Tensor count_argmax(const LogitChunk& chunk);

// The two halves of a loss on the targets, for a caller that cannot have both at once.
struct RowSummary {
  at::Tensor log_probabilities() const { return target_logits.sub(log_sum_exps); }

  at::Tensor log_sum_exps;
  at::Tensor target_logits;
};
RowSummary summarise(const Kernels& kernels, const LogitChunk& chunk);
// Overwrites the logits with the gradient of the sum of `slopes` times the log-probabilities.
void write_gradient(const Kernels& kernels, const LogitChunk& chunk, const at::Tensor& log_sum_exps,
                    const at::Tensor& slopes);

}  // namespace zerotrain
