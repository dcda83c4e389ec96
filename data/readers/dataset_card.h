// The `configs` of a dataset's card, which is the YAML at the top of its README.md.
#pragma once

#include <map>

#include "core/json.h"

namespace zerotrain {

using SplitFiles = std::map<std::string, std::vector<std::string>>;

// Returns the card as the hub's API gives it, but with only the configs, or null if there are no
// configs. Throws InputError.
Json read_dataset_card(const Path& folder);

// "**" stands for any number of folders, and within a name for any text.
bool matches_glob(const std::string& pattern, const std::string& name);

// One config of a dataset card. A dataset without configs is given one that lists no files.
class DatasetConfig {
 public:
  // Takes the config that the first of `choices` names, and removes that name from `choices`.
  // Otherwise takes the default config. Throws InputError, or Json::exception for a malformed card.
  DatasetConfig(const std::string& dataset, const Json& card, std::vector<std::string>& choices);

  bool has_others() const { return has_others_; }
  // The config's `data_dir` with a slash at the end, or an empty string.
  const std::string& folder() const { return folder_; }

  bool lists_files() const { return !patterns_.empty(); }
  std::vector<std::string> patterns_of(const std::string& split) const;
  SplitFiles splits_among(const std::vector<std::string>& sorted_files) const;
  // Throws InputError if the split names a file, without wildcards, that is not among `files`.
  void check_files_exist(const std::string& split, const std::vector<std::string>& files) const;

 private:
  std::string dataset_;
  bool has_others_ = false;
  std::string folder_;
  SplitFiles patterns_;  // relative to the folder
};

}  // namespace zerotrain
