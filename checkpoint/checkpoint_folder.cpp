#include "checkpoint/checkpoint_folder.h"

#include <charconv>
#include <set>

#include "checkpoint/checkpoint.h"

namespace zerotrain {
namespace {

using std::filesystem::directory_iterator;

std::optional<int64_t> step_in_name(const Path& folder) {
  const std::string name = folder.filename();
  int64_t step = 0;
  std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), step);
  return name == checkpoint_path("", step) ? std::optional(step) : std::nullopt;
}

Path unused_name(const Path& wanted) {
  Path name = wanted;
  for (int number = 2; exists(name); ++number) name = formatted("{}-{}", wanted.string(), number);
  return name;
}

bool holds_only_own_files(const Path& checkpoint) {
  if (is_symlink(checkpoint) || !is_directory(checkpoint)) return false;
  std::set<Path> own = {kManifestFile};
  try {
    const Checkpoint opened(checkpoint);
    for (const FileRecord& file : opened.manifest().files) {
      for (Path name = file.name; !name.empty(); name = name.parent_path()) own.insert(name);
    }
  } catch (const InputError&) {
    return false;
  }
  own.insert("model");
  return std::ranges::all_of(
      std::filesystem::recursive_directory_iterator(checkpoint), [&](const auto& entry) {
        return !entry.is_symlink() && own.contains(entry.path().lexically_relative(checkpoint));
      });
}

}  // namespace

Path checkpoint_path(const Path& checkpoints, int64_t step) {
  return checkpoints / formatted("step-{}", step);
}

Path partial_path(const Path& checkpoint) { return Path(checkpoint) += ".partial"; }

std::map<int64_t, Path> list_checkpoints(const Path& checkpoints) {
  std::map<int64_t, Path> found;
  if (!is_directory(checkpoints)) return found;
  for (const auto& entry : directory_iterator(checkpoints)) {
    if (const std::optional<int64_t> step = step_in_name(entry.path())) found[*step] = entry.path();
  }
  return found;
}

Path find_checkpoint(const Path& path) {
  if (is_directory(path) && (Checkpoint::is_at(path) || step_in_name(canonical(path)))) return path;
  for (const Path& folder : {path, path / "checkpoints"}) {
    if (const auto found = list_checkpoints(folder); !found.empty()) return found.rbegin()->second;
  }
  throw InputError(
      "{} is not a checkpoint: it has no {}. Name a folder such as OUT/checkpoints/step-100",
      path.string(), kManifestFile);
}

void prepare_checkpoint_folder(const Path& checkpoints, int64_t last_own_step, Log& log) {
  if (!is_directory(checkpoints)) return;
  for (const auto& entry : std::vector(directory_iterator(checkpoints), {})) {
    if (entry.path().extension() == ".partial" && step_in_name(entry.path().stem()))
      remove_all(entry.path());
  }

  for (const auto& [step, folder] : list_checkpoints(checkpoints)) {
    if (step <= last_own_step) continue;
    const Path aside = unused_name(Path(folder) += ".superseded");
    publish(folder, aside);
    log.note(formatted("moved {} to {}, since this run does not follow from it", folder.string(),
                       aside.filename().string()));
  }
}

void keep_newest_checkpoints(const Path& checkpoints, int64_t count,
                             std::span<const int64_t> spared_steps) {
  for (auto all = list_checkpoints(checkpoints); std::ssize(all) > count; all.erase(all.begin())) {
    if (std::ranges::count(spared_steps, all.begin()->first) > 0 ||
        !holds_only_own_files(all.begin()->second))
      continue;
    const Path doomed = partial_path(all.begin()->second);
    publish(all.begin()->second, doomed);
    remove_all(doomed);
  }
}

}  // namespace zerotrain
