#pragma once

#include "data/token_cache.h"
#include "models/architecture.h"
#include "runtime/config/config.h"

namespace zerotrain {

// --seq-len, or the length that texts and packs have without it.
int64_t read_max_length(Config& config, const Architecture& architecture);

// The flags that say how data is prepared for a model.
struct DataSource {
  // `cores` are those of the whole host. Collective.
  DataSource(Config& config, const CompanionFiles& model_files, const Architecture& architecture,
             std::vector<int> cores, Job& job);

  // The files of a flag, tokenised. Collective.
  Dataset open(Config& config, std::string_view flag, Job& job, Log& log) const;

  // Whether the user has left it to the run to find the --seq-len that fits its memory.
  static bool may_fit_length(Config& config);

  DataOptions options;
  Preparation preparation;
};

}  // namespace zerotrain
