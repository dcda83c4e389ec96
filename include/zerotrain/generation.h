// What `Engine::generate` takes and returns.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace zerotrain {

// These apply in this order, as in transformers.
struct SamplingOptions {
  double repetition_penalty = 1;  // for the tokens of the prompt and of the answer so far
  double temperature = 1;         // 0 is greedy
  int64_t top_k = 0;              // 0 keeps all tokens
  double top_p = 1;
  double min_p = 0;
  uint64_t seed = 0;
};

struct GenerationOptions {
  int64_t max_new_tokens = 128;
  int64_t num_generations = 1;  // answers for each prompt
  SamplingOptions sampling;
  std::optional<std::vector<int32_t>> stop_ids;  // by default the model's end tokens
};

struct Completion {
  std::vector<int32_t> ids;  // including the stop token
  // The model's own, one for each token. The sampling options do not change them.
  std::vector<float> logprobs;
  bool ended = false;  // otherwise it was cut off at its limit
};

}  // namespace zerotrain
