// Other settings for a run, in the words and flags that a user needs.
#pragma once

#include "runtime/config/setting.h"
#include "runtime/planner/search.h"

namespace zerotrain {

constexpr int64_t kSuggestedLoraRank = 16;

struct Suggestion : Candidate {
  // Describes how `better` differs from `now`.
  Suggestion(const MemorySettings& now, Candidate better);

  // The changes as flags, to paste into a shell.
  std::string flags() const;
  // A line such as "a full fine-tune with ...: 9.1 GiB a rank, and 83 GiB of RAM".
  std::string describe() const;

  std::string summary;
  std::vector<AnySetting> changes;
  bool same_mathematics = true;
};

// The settings that change the grid `now` to `other`.
std::vector<AnySetting> changes_of_grid(Grid now, Grid other);

}  // namespace zerotrain
