// How to generate, from the flags and from the model's generation_config.json.
#pragma once

#include "runtime/config/run_config.h"
#include "text/companion_files.h"

namespace zerotrain {

// A flag wins over the file. Logs what the file changes, and names its settings that are not
// implemented.
GenerationSettings decide_generation(const RunConfig& config, const CompanionFiles& files,
                                     Log& log);

// How a training run samples its answers. The model's own settings do not apply.
GenerationSettings decide_rollouts(RunConfig& config, int64_t usual_answers);

}  // namespace zerotrain
