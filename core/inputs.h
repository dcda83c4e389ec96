#pragma once

#include <string>
#include <vector>

#include "core/file.h"

namespace zerotrain {

// What a command reads, and so must not replace. Files are told apart by identity, not by name.
class Inputs {
 public:
  // A file, or a folder with the files in it. `role` is for messages, as in "--data".
  void add(const Path& path, const std::string& role);

  bool has(const Path& path) const;
  // Both throw InputError, which ends with `remedy`: if `path` is an input or holds one, and if it
  // is one.
  void refuse_to_replace(const Path& path, std::string_view remedy) const;
  void refuse_to_write_in(const Path& folder, std::string_view remedy) const;

 private:
  struct Input {
    Path path;
    std::string role;
  };

  const Input* find(const Path& path) const;

  std::vector<Input> inputs_;
};

}  // namespace zerotrain
