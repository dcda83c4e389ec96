#include "core/inputs.h"

#include <algorithm>

#include "core/error.h"

namespace zerotrain {
namespace {

bool is_same(const Path& one, const Path& other) {
  std::error_code missing;
  return equivalent(one, other, missing);
}

bool lies_in(const Path& inner, const Path& outer) {
  std::error_code missing;
  // Replacing a folder also removes the links in it, wherever they lead, so both the path as given
  // and its target are tested.
  for (Path at : {absolute(inner).lexically_normal(), canonical(inner, missing)}) {
    for (; at.has_relative_path(); at = at.parent_path()) {
      if (is_same(at, outer)) return true;
    }
  }
  return false;
}

}  // namespace

void Inputs::add(const Path& path, const std::string& role) {
  inputs_.push_back({path, role});
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator(path, no_folder)) {
    if (entry.is_regular_file(no_folder)) inputs_.push_back({entry.path(), role});
  }
}

const Inputs::Input* Inputs::find(const Path& path) const {
  const auto found =
      std::ranges::find_if(inputs_, [&](const Input& input) { return is_same(input.path, path); });
  return found == inputs_.end() ? nullptr : &*found;
}

bool Inputs::has(const Path& path) const { return find(path) != nullptr; }

void Inputs::refuse_to_replace(const Path& path, std::string_view remedy) const {
  for (const auto& [input, role] : inputs_) {
    if (lies_in(input, path))
      throw InputError("this would replace {}, which it reads as {}; {}", path.string(), role,
                       remedy);
  }
}

void Inputs::refuse_to_write_in(const Path& folder, std::string_view remedy) const {
  if (const Input* input = find(folder))
    throw InputError("this would replace {}, which it reads as {}; {}", folder.string(),
                     input->role, remedy);
}

}  // namespace zerotrain
