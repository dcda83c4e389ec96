// Turns the user's data files into a Dataset, once on each host.
#pragma once

#include "comm/job/job.h"
#include "data/data_options.h"
#include "data/encoding/tokenize.h"
#include "zerotrain/observer.h"

namespace zerotrain {

struct Preparation {
  std::optional<Path> cache;  // by default under the user's cache folder
  std::vector<int> cores;     // the CPU cores to tokenise on

  Path cache_folder() const { return cache.value_or(user_cache_folder() / "zerotrain" / "tokens"); }
};

// One rank of each host finds the files and tokenises them, and the others wait as long as it makes
// progress. Large data is cached for later runs. Logs what was truncated, and throws InputError if
// no token is left to train on. Collective.
Dataset open_dataset(const std::function<Sources()>& find_files, const std::string& name,
                     const DataOptions& options, const Preparation& preparation, Job& job,
                     Log& log);

// Describes the records that were truncated or dropped for their length, with their lines. Returns
// nothing if there were none.
std::optional<std::string> describe_left_out(const Dataset& dataset, const DataOptions& options);

}  // namespace zerotrain
