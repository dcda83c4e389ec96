// The folder that holds a run's checkpoints. "step-N" is always complete: a checkpoint is written
// as "step-N.partial", and takes that name again before it is deleted.
#pragma once

#include <map>
#include <optional>
#include <span>

#include "core/file.h"
#include "zerotrain/observer.h"

namespace zerotrain {

Path checkpoint_path(const Path& checkpoints, int64_t step);
Path partial_path(const Path& checkpoint);

// Lists the checkpoints by step. The folder need not exist.
std::map<int64_t, Path> list_checkpoints(const Path& checkpoints);

// Returns `path` if it is a checkpoint, or the newest checkpoint if it is a run's output folder or
// checkpoint folder.
Path find_checkpoint(const Path& path);

// Call before a run's first step. Removes what a crash left half-written, and moves aside the
// checkpoints after `last_own_step`, which this run does not continue from.
void prepare_checkpoint_folder(const Path& checkpoints, int64_t last_own_step, Log& log);

// Removes the files that a save writes, and the folders that are empty then.
void remove_partial(const Path& partial);

// If `folder` is a run's checkpoint, records beside it that the run in `output` needs it.
void mark_as_needed(const Path& folder, const Path& output);

// The functions below never remove a checkpoint that is marked as needed, or that holds a file of
// the user's.

// The newest checkpoint before that step, if it is automatic.
std::optional<Path> replaceable_checkpoint(const Path& checkpoints, int64_t before_step);
// Removes the `replaceable_checkpoint` until there is none, and returns whether it removed any.
bool remove_automatic_checkpoints(const Path& checkpoints, int64_t before_step);
// Removes all but the newest `count` checkpoints and those of `kept_steps`.
void keep_newest_checkpoints(const Path& checkpoints, int64_t count,
                             std::span<const int64_t> kept_steps);

// Call once the export is complete. Removes the files that only served to resume the run, and the
// folder if that leaves it empty.
void remove_recovery_files(const Path& checkpoints);

}  // namespace zerotrain
