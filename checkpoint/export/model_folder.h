// The folder that a model or an adapter is written to. Only the files of one that zerotrain wrote
// are ever replaced; the folder, a link to it and all else in it stay as they are.
#pragma once

#include "checkpoint/pretrained/model_description.h"
#include "core/inputs.h"

namespace zerotrain {

// Under this key a weights file's metadata lists the files that were written beside it.
constexpr const char* kWrittenBesideKey = "zerotrain";
constexpr const char* kHistoryKey = "zerotrain_history";

class ModelFolder {
 public:
  // Throws InputError if it is a file.
  explicit ModelFolder(const Path& name);

  bool holds_own_model() const { return !own_files().empty(); }
  bool is_empty() const;
  // Of a whole model of ours: the history that it was written with, which may be empty.
  std::optional<std::string> history() const;
  // Of such a model.
  std::filesystem::file_time_type written_at() const;

  // Throws InputError if removing the model would destroy an input.
  void check_removal(const Inputs& inputs) const;
  // The same, or if a file that is not ours stands in the way of `next`.
  void check_replacement(const ModelDescription& next, const Inputs& inputs) const;

  // Where the next model is built: on the same file system.
  Path staging() const;
  // Puts that in the place of the old model. A crash in between leaves one that does not load.
  void install(const Path& staged) const;
  void remove_model() const;

 private:
  // Each depends only on those before it, and the config is last.
  static std::vector<std::string> own_files_in(const Path& folder);
  std::vector<std::string> own_files() const { return own_files_in(path_); }
  void refuse_foreign(const std::map<std::string, std::string>& files) const;
  void remove_own_files() const;

  Path name_;
  Path path_;  // with no links
};

}  // namespace zerotrain
