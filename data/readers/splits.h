// Which of a dataset's files make a split, by the rules of `datasets.load_dataset`.
#pragma once

#include "core/json.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// What is taken of a dataset that has several splits, unless one is named.
enum class Use : uint8_t { kTraining, kHeldOut };

struct DatasetListing {
  std::string name;
  std::vector<std::string> files;  // relative to its root
  Json card;                       // the YAML at the top of its README
  // A user's own folder: a data file that `datasets` would pass over is an error.
  bool is_local = false;
};

// Whether its extension is that of a format which zerotrain reads.
bool has_data_extension(const std::string& file);

// Whether its name or its folder's says so in any spelling, as Test.csv and split=val/0.parquet do.
bool is_plainly_held_out(const std::string& file);

// `choices` are none, a config, a split, or both. The log is told of the files that are not taken.
// Throws InputError, also where `datasets` would train on a file that is plainly held out.
std::vector<std::string> files_of_dataset(const DatasetListing& dataset,
                                          std::vector<std::string> choices, Use use, Log& log);

// "a, b and 7 more".
std::string first_few(const std::vector<std::string>& names, size_t most = 10);

}  // namespace zerotrain
