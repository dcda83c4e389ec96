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

  // The changes, to paste into a shell.
  std::string flags() const;
  // "a full fine-tune with ...: 9.1 GiB a rank and 83 GiB of RAM".
  std::string describe() const;
};

struct Verdict {
  bool fits = true;
  // The config's limit on the weights that stay gathered, lowered to what there is room for.
  int64_t live_parameters = 0;
  // The config's; or the model's, if the config is silent and sums in fp32 do not fit.
  std::optional<DType> accumulation_dtype;
  PassBounds passes;
  int64_t head_rows = 0;
  int64_t step_tokens = 0;   // the most that a rank can have
  bool accumulates = false;  // a step may take several passes
  Footprint footprint;
  std::string reason;                   // if it does not fit
  std::vector<Suggestion> suggestions;  // then; those that train the same tensors first
  // Then, whether only what keeps long sums exact is too much. A run takes a suggestion for that.
  bool short_for_sums = false;

  // The first that trains the same model; null if there is none.
  const Suggestion* fastest_equivalent() const;
};

Verdict judge(FootprintEstimator& estimator, MemorySettings settings, const Capacity& capacity);

// The reason and the suggestions, on several lines.
std::string explain(const Verdict& verdict);

}  // namespace zerotrain
