// The `configs` of a dataset's card, which is the YAML at the top of its README.md.
#pragma once

#include <map>

#include "core/json.h"

namespace zerotrain {

using SplitFiles = std::map<std::string, std::vector<std::string>>;

// As the hub's API gives it, but only the configs. Null if there are none. Throws InputError.
Json read_dataset_card(const Path& folder);

// "**" stands for any number of folders, and within a name for any text.
bool matches_glob(const std::string& pattern, const std::string& name);

// One of a card's configs. A dataset without any has one that lists no files.
class DatasetConfig {
 public:
  // The one that `choices` start with, which then leaves them; or else the default. Throws
  // InputError, or Json::exception for a card in another form.
  DatasetConfig(const std::string& dataset, const Json& card, std::vector<std::string>& choices);

  bool has_others() const { return has_others_; }
  // Its `data_dir` with a slash at the end, or nothing.
  const std::string& folder() const { return folder_; }

  bool lists_files() const { return !patterns_.empty(); }
  std::vector<std::string> patterns_of(const std::string& split) const;
  SplitFiles splits_among(const std::vector<std::string>& sorted_files) const;
  // Throws InputError if the split names a file outright that is not among `files`.
  void check_files_exist(const std::string& split, const std::vector<std::string>& files) const;

 private:
  std::string dataset_;
  bool has_others_ = false;
  std::string folder_;
  SplitFiles patterns_;  // relative to the folder
};

}  // namespace zerotrain
