#pragma once

#include <string>

#include "zerotrain/generation.h"

namespace zerotrain {

struct GenerationSettings {
  int64_t new_tokens(bool is_chat) const { return max_new_tokens.value_or(is_chat ? 2048 : 128); }

  SamplingOptions sampling;
  std::optional<int64_t> max_new_tokens;
  std::vector<std::string> stop_texts;
  int64_t answers = 1;  // for each prompt
};

}  // namespace zerotrain
