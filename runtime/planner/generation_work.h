// What the planner knows of the prompts that a generator will get.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace zerotrain {

struct GenerationWork {
  // `limit` is the most new tokens of each of the answers.
  void add(int64_t prompt, int64_t limit, int64_t count) {
    answers += count;
    prompt_tokens += prompt * count;
    new_tokens += limit * count;
    longest_prompt = std::max(longest_prompt, prompt);
    longest = std::max(longest, prompt + limit);
  }

  // The sums count a prompt once for each of its answers.
  int64_t answers = 0;
  int64_t prompt_tokens = 0;
  int64_t new_tokens = 0;
  int64_t longest_prompt = 0;
  int64_t longest = 0;  // a prompt with its new tokens

  bool marks_tokens = false;  // for a repetition penalty
  // The engine has all blocks, sharded as for training. Otherwise it has only its own stage's.
  bool borrows_engine = false;
  bool is_for_steps = false;  // a training run generates this before each step
  // What --max-sequences, --cache-tokens and --pass-tokens give.
  std::optional<int64_t> most_sequences;
  std::optional<int64_t> most_cache_tokens;
  std::optional<int64_t> most_prefill_tokens;
};

}  // namespace zerotrain
