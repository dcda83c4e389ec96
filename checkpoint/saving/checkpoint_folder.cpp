#include "checkpoint/saving/checkpoint_folder.h"

#include <charconv>
#include <set>

#include "checkpoint/pretrained/adapter.h"
#include "checkpoint/saving/checkpoint.h"
#include "core/regex.h"

namespace zerotrain {
namespace {

using std::filesystem::directory_iterator;

constexpr const char* kReferenceScores = R"(reference-[0-9a-f]{16}\.bin)";
constexpr const char* kShards =
    R"((weights|first_moment|second_moment)-\d{5}\.safetensors|shards-\d+\.json)";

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

Path mark_of(const Path& checkpoint) { return Path(checkpoint) += ".needed"; }

bool may_be_removed(const Path& checkpoint) {
  return !exists(mark_of(checkpoint)) && !exists(symlink_status(partial_path(checkpoint))) &&
         holds_only_own_files(checkpoint);
}

void remove_checkpoint(const Path& checkpoint) {
  publish(checkpoint, partial_path(checkpoint));
  remove_all(partial_path(checkpoint));
}

// `name` is relative to the checkpoint. It may be that of a folder.
bool is_written_by_a_save(const Path& name) {
  if (*name.begin() != "model") {
    return name == kManifestFile || name == kPassThroughFile || name == kSourceStateFile ||
           is_ascii_match(name.string(), kShards) ||
           is_ascii_match(name.string(), kReferenceScores);
  }
  const Path inner = name.lexically_relative("model");
  return inner == "." || inner == kAdapterConfig ||
         std::ranges::any_of(companion_file_names(), [&](const Path& file) {
           return inner == file || inner == file.parent_path();
         });
}

void remove_own_files(const Path& folder, const Path& partial) {
  std::error_code stays;
  for (const auto& entry : std::vector(directory_iterator(folder, stays), {})) {
    if (entry.is_symlink(stays) || !is_written_by_a_save(entry.path().lexically_relative(partial)))
      continue;
    if (entry.is_directory(stays)) {
      remove_own_files(entry.path(), partial);
    } else {
      remove(entry.path(), stays);
    }
  }
  remove(folder, stays);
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
  throw InputError("{} is not a checkpoint: {}. Name a folder such as OUT/checkpoints/step-100",
                   path.string(),
                   exists(path) ? formatted("it has no {}", kManifestFile) : "it does not exist");
}

void prepare_checkpoint_folder(const Path& checkpoints, int64_t last_own_step, Log& log) {
  if (!is_directory(checkpoints)) return;
  for (const auto& entry : std::vector(directory_iterator(checkpoints), {})) {
    const Path& partial = entry.path();
    if (partial.extension() != ".partial" || !step_in_name(partial.stem())) continue;
    remove_partial(partial);
    if (!exists(symlink_status(partial))) continue;
    const Path aside = unused_name(Path(partial) += ".kept");
    publish(partial, aside);
    log.note(formatted("moved {} to {}, since it holds files that no run wrote", partial.string(),
                       aside.filename().string()));
  }

  for (const auto& [step, folder] : list_checkpoints(checkpoints)) {
    if (step <= last_own_step) continue;
    const Path aside = unused_name(Path(folder) += ".superseded");
    publish(folder, aside);
    if (exists(mark_of(folder))) publish(mark_of(folder), mark_of(aside));
    log.note(formatted("moved {} to {}, since this run does not continue from it", folder.string(),
                       aside.filename().string()));
  }
}

void remove_partial(const Path& partial) {
  std::error_code missing;
  if (is_directory(symlink_status(partial, missing))) remove_own_files(partial, partial);
}

void mark_as_needed(const Path& folder, const Path& output) {
  std::error_code missing;
  const Path checkpoint = canonical(folder, missing);
  if (!step_in_name(checkpoint) || !Checkpoint::is_at(checkpoint)) return;
  const File mark = File::open_for_writing(mark_of(checkpoint));
  const std::string line = formatted("needed by {}\n", canonical(output).string());
  if (mark.read_rest().find(line) == std::string::npos) mark.append(line);
  mark.sync();
}

std::optional<Path> replaceable_checkpoint(const Path& checkpoints, int64_t before_step) {
  const std::map<int64_t, Path> all = list_checkpoints(checkpoints);
  const auto later = all.lower_bound(before_step);
  if (later == all.begin()) return std::nullopt;
  const Path& newest = std::prev(later)->second;
  if (!may_be_removed(newest) || !Checkpoint(newest).manifest().automatic) return std::nullopt;
  return newest;
}

bool remove_automatic_checkpoints(const Path& checkpoints, int64_t before_step) {
  bool removed = false;
  while (const std::optional<Path> folder = replaceable_checkpoint(checkpoints, before_step)) {
    remove_checkpoint(*folder);
    removed = true;
  }
  return removed;
}

void remove_recovery_files(const Path& checkpoints) {
  if (!is_directory(checkpoints)) return;
  bool removed = remove_automatic_checkpoints(checkpoints, INT64_MAX);
  for (const auto& entry : std::vector(directory_iterator(checkpoints), {})) {
    if (is_ascii_match(entry.path().filename().string(), kReferenceScores))
      removed |= remove(entry.path());
  }
  std::error_code not_empty;
  if (removed && !is_symlink(checkpoints)) remove(checkpoints, not_empty);
}

void keep_newest_checkpoints(const Path& checkpoints, int64_t count,
                             std::span<const int64_t> kept_steps) {
  for (auto all = list_checkpoints(checkpoints); std::ssize(all) > count; all.erase(all.begin())) {
    const auto& [step, folder] = *all.begin();
    if (std::ranges::count(kept_steps, step) == 0 && may_be_removed(folder))
      remove_checkpoint(folder);
  }
}

}  // namespace zerotrain
