// Decides which of a dataset's files make a split, by the rules of `datasets.load_dataset`.
#pragma once

#include "core/json.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The purpose of the data, which chooses among a dataset's splits unless the user names one.
enum class Use : uint8_t { kTraining, kHeldOut };

struct DatasetListing {
  std::string name;
  std::vector<std::string> files;  // relative to the dataset's root
  Json card;                       // the YAML at the top of the dataset's README
  // In a user's own folder, a data file that `datasets` would skip is an error.
  bool is_local = false;
};

// Whether the file's extension is that of a format which zerotrain reads.
bool has_data_extension(const std::string& file);

// Whether the name of the file or of a folder above it marks the file as held out, as Test.csv and
// split=val/0.parquet do.
bool is_plainly_held_out(const std::string& file);

// `choices` is empty, or names a config, a split, or both. Logs the files that are not taken.
// Throws InputError, also where `datasets` would train on a file that is plainly held out.
std::vector<std::string> files_of_dataset(const DatasetListing& dataset,
                                          std::vector<std::string> choices, Use use, Log& log);

// Lists at most `most` names, as in "a, b and 7 more".
std::string first_few(const std::vector<std::string>& names, size_t most = 10);

}  // namespace zerotrain
