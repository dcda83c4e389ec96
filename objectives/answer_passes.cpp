#include "objectives/answer_passes.h"

#include <deque>

#include "data/encoding/encoded_record.h"

namespace zerotrain {
namespace {

// Answers that go into a tile together.
struct Bundles {
  std::vector<Range> answers;
  std::vector<SampleSize> sizes;
};

// Each answer repeats the prompt's last token, which predicts the answer's first.
Bundles bundles_within(std::span<const AnswerTokens> answers, int64_t most_tokens) {
  Bundles bundles;
  for (int64_t i = 0; i < std::ssize(answers); ++i) {
    const int64_t prompt = std::ssize(answers[i].prompt);
    const int64_t own = std::ssize(answers[i].answer);
    if (i > 0 && answers[i].prompt.data() == answers[i - 1].prompt.data() &&
        bundles.sizes.back().tokens + own + 1 <= most_tokens) {
      ++bundles.answers.back().end;
      bundles.sizes.back() += {1, own + 1, own, own * (2 * prompt + own)};
    } else {
      bundles.answers.push_back({i, i + 1});
      bundles.sizes.push_back({1, prompt + own, own, (prompt + own) * (prompt + own)});
    }
  }
  return bundles;
}

// A bundle must fit in a tile, and must not leave other ranks idle.
Bundles bundles_for(std::span<const AnswerTokens> answers, const BatchPlan& batches) {
  SampleSize total;
  for (const SampleSize& size : bundles_within(answers, INT64_MAX).sizes) total += size;
  const int64_t share = batches.data_ranks() == 1
                            ? total.tokens
                            : ceil_div(5 * total.tokens, 4 * batches.data_ranks());
  return bundles_within(answers, std::min(batches.bounds().tile_tokens, share));
}

}  // namespace

std::vector<Pass> passes_of_answers(std::span<const AnswerTokens> answers, const BatchPlan& batches,
                                    int rank, bool shares_prompts,
                                    const std::function<Batch(const AnswerTile&)>& batch_of) {
  const Bundles bundles =
      shares_prompts ? bundles_for(answers, batches) : bundles_within(answers, 0);
  return batches.passes_of(bundles.sizes, rank, [&](const SampleIndices& chosen) {
    AnswerTile tile;
    std::deque<LabelledTokens> storage;
    for (const int64_t bundle : chosen) {
      const Range range = bundles.answers[bundle];
      tile.groups.push_back(range.size());
      for (int64_t i = range.begin; i < range.end; ++i) {
        const auto& [prompt, answer] = answers[i];
        auto& [tokens, labels] = storage.emplace_back(
            LabelledTokens{{prompt.begin(), prompt.end()}, TokenIds(prompt.size(), kIgnoredLabel)});
        tokens.insert(tokens.end(), answer.begin(), answer.end());
        labels.insert(labels.end(), answer.begin(), answer.end());
        tile.answers.push_back(i);
        tile.sequences.push_back({tokens, labels});
      }
    }
    return batch_of(tile);
  });
}

}  // namespace zerotrain
