// Whether a run fits, and which settings would fit or be faster.
#pragma once

#include "runtime/planner/suggestion.h"

namespace zerotrain {

struct Verdict {
  bool fits = true;
  // The given settings, with what the memory decides: the passes, the limit on the weights that
  // stay gathered, the gradient accumulation dtype, and the frozen groups on the host.
  MemorySettings settings;
  int64_t head_rows = 0;
  int64_t step_tokens = 0;   // the most tokens that a rank can have in a step
  bool accumulates = false;  // a step may take several passes
  Footprint footprint;
  std::string reason;  // why the run does not fit
  // If the run does not fit, settings that do, with those that train the same tensors first.
  // Otherwise at most one, which is faster.
  std::vector<Suggestion> suggestions;
  // Whether the run would fit but for the buffers of precise gradient accumulation. Training then
  // applies a suggestion by itself.
  bool lacks_only_accumulation_memory = false;

  // The first suggestion that trains the same model; null if there is none.
  const Suggestion* fastest_equivalent() const;
};

// What `judge` looks for besides a way out for a run that does not fit.
enum class Seek : uint8_t {
  kNothing,
  kFaster,   // a faster layout, for a run that fits
  kFastest,  // also for a run that lacks only the memory to accumulate: it may get another grid
};

Verdict judge(FootprintEstimator& estimator, MemorySettings settings, const Capacity& capacity,
              Seek seek);

// The reason and the suggestions, on several lines.
std::string explain(const Verdict& verdict);

}  // namespace zerotrain
