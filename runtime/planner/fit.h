// Whether a run fits, and which settings would.
#pragma once

#include "runtime/config/setting.h"
#include "runtime/planner/capacity.h"

namespace zerotrain {

struct Suggestion {
  std::string summary;
  std::vector<AnySetting> changes;
  Footprint footprint;
  bool same_mathematics = true;

  // The changes as flags, to paste into a shell.
  std::string flags() const;
  // A line such as "a full fine-tune with ...: 9.1 GiB a rank, and 83 GiB of RAM".
  std::string describe() const;
};

struct Verdict {
  bool fits = true;
  // The config's limit on the weights that stay gathered, lowered to what fits in memory.
  int64_t live_parameters = 0;
  // The config's grad_accum_dtype; or the compute dtype, if none is given and fp32 does not fit.
  std::optional<DType> accumulation_dtype;
  PassBounds passes;
  int64_t head_rows = 0;
  int64_t step_tokens = 0;   // the most tokens that a rank can have in a step
  bool accumulates = false;  // a step may take several passes
  Footprint footprint;
  std::string reason;                   // why the run does not fit
  std::vector<Suggestion> suggestions;  // if it does not fit; those of the same tensors first
  // Whether the run would fit but for the buffers of precise gradient accumulation. Training then
  // applies a suggestion by itself.
  bool lacks_only_accumulation_memory = false;

  // The first suggestion that trains the same model; null if there is none.
  const Suggestion* fastest_equivalent() const;
};

Verdict judge(FootprintEstimator& estimator, MemorySettings settings, const Capacity& capacity);

// The reason and the suggestions, on several lines.
std::string explain(const Verdict& verdict);

}  // namespace zerotrain
