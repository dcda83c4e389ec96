// How to generate, from the flags and from the model's generation_config.json.
#pragma once

#include "runtime/config/run_config.h"
#include "text/companion_files.h"
#include "zerotrain/generation.h"

namespace zerotrain {

struct GenerationSettings {
  int64_t new_tokens(bool is_chat) const { return max_new_tokens.value_or(is_chat ? 2048 : 128); }

  SamplingOptions sampling;
  std::optional<int64_t> max_new_tokens;
  std::vector<std::string> stop_texts;
  int64_t answers = 1;  // for each prompt
};

// A flag wins over the file. Logs what the file changes, and names its settings that are not
// implemented.
GenerationSettings decide_generation(const RunConfig& config, const CompanionFiles& files,
                                     Log& log);

}  // namespace zerotrain
