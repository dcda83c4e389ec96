// From users' data files to a Dataset, once for each host.
#pragma once

#include "comm/job/job.h"
#include "data/data_options.h"
#include "data/encoding/tokenize.h"
#include "zerotrain/observer.h"

namespace zerotrain {

struct Preparation {
  std::optional<Path> cache;  // by default in the user's cache folder
  std::vector<int> cores;     // to tokenise on

  Path cache_folder() const { return cache.value_or(user_cache_folder() / "zerotrain" / "tokens"); }
};

// One rank of each host finds the files and tokenises, and the others wait for as long as it gets
// on. Large data is kept for later runs. Says what was cut, and throws InputError if no token is
// left to train on. Collective.
Dataset open_dataset(const std::function<Sources()>& find_files, const std::string& name,
                     const DataOptions& options, const Preparation& preparation, Job& job,
                     Log& log);

// What was cut or dropped for its length, and on which lines; nothing if all is trained.
std::optional<std::string> describe_left_out(const Dataset& dataset, const DataOptions& options);

}  // namespace zerotrain
