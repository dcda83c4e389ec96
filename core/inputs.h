#pragma once

#include <string>
#include <vector>

#include "core/file.h"

namespace zerotrain {

// The files that a command reads, and so must not replace. They are compared by identity, not by
// name.
class Inputs {
 public:
  // Adds a file, or a folder with the files in it. `role` names it in messages, as in "--data".
  void add(const Path& path, const std::string& role);

  bool has(const Path& path) const;
  // Throws an InputError that ends with `remedy`, if `path` is an input or contains one.
  void refuse_to_replace(const Path& path, std::string_view remedy) const;
  // Throws an InputError that ends with `remedy`, if `folder` itself is an input.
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
