// The folder that a model or an adapter is written to. Only the files of a model that zerotrain
// wrote are ever replaced; the folder, a link to it and everything else in it stay as they are.
#pragma once

#include "checkpoint/pretrained/model_description.h"
#include "core/inputs.h"

namespace zerotrain {

// Under this key a weights file's metadata lists the files that were written beside it.
constexpr const char* kWrittenBesideKey = "zerotrain";
constexpr const char* kHistoryKey = "zerotrain_history";

class ModelFolder {
 public:
  // Throws InputError if `name` is a file.
  explicit ModelFolder(const Path& name);

  bool holds_own_model() const { return !own_files().empty(); }
  bool is_empty() const;
  // The history that the folder's model was written with, which may be empty. Returns nothing
  // unless the folder holds a complete model that zerotrain wrote.
  std::optional<std::string> history() const;
  // When the model was written. The folder must hold a model that zerotrain wrote.
  std::filesystem::file_time_type written_at() const;

  // Throws InputError if removing the model would destroy an input.
  void check_removal(const Inputs& inputs) const;
  // Throws InputError if writing `next` would destroy an input, or if a file that zerotrain did not
  // write is in the way.
  void check_replacement(const ModelDescription& next, const Inputs& inputs) const;

  // The folder in which the next model is built, on the same file system.
  Path staging() const;
  // Replaces the old model by the one in `staged`. A crash midway leaves a model that does not
  // load.
  void install(const Path& staged) const;
  void remove_model() const;

 private:
  // The files that zerotrain wrote. Each depends only on those before it, and the config is last.
  static std::vector<std::string> own_files_in(const Path& folder);
  std::vector<std::string> own_files() const { return own_files_in(path_); }
  void refuse_foreign(const std::map<std::string, std::string>& files) const;
  void remove_own_files() const;

  Path name_;
  Path path_;  // with all links resolved
};

}  // namespace zerotrain
