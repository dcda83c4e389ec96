// Divides generated answers among the ranks, and into passes and tiles.
#pragma once

#include "data/batching/batch_plan.h"

namespace zerotrain {

// Answers to one prompt must be neighbours, and view the same prompt in memory.
struct AnswerTokens {
  std::span<const int32_t> prompt;
  std::span<const int32_t> answer;
};

struct AnswerTile {
  std::vector<int64_t> answers;     // as indices
  std::vector<Sequence> sequences;  // each answer after its prompt, with the answer as the targets
  std::vector<int64_t> groups;      // see TokenBatch::of
};

// This rank's passes. With `shares_prompts`, a prompt counts once for its answers in the same tile.
std::vector<Pass> passes_of_answers(std::span<const AnswerTokens> answers, const BatchPlan& batches,
                                    int rank, bool shares_prompts,
                                    const std::function<Batch(const AnswerTile&)>& batch_of);

}  // namespace zerotrain
