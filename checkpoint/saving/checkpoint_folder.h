// The folder that holds a run's checkpoints. "step-N" is always whole: one is written as
// "step-N.partial", and takes that name again before it is deleted.
#pragma once

#include <map>
#include <optional>
#include <span>

#include "core/file.h"
#include "zerotrain/observer.h"

namespace zerotrain {

Path checkpoint_path(const Path& checkpoints, int64_t step);
Path partial_path(const Path& checkpoint);

// By step. The folder need not exist.
std::map<int64_t, Path> list_checkpoints(const Path& checkpoints);

// `path` if it is a checkpoint; the newest one, if it is a run's output or checkpoint folder.
Path find_checkpoint(const Path& path);

// Before a run's first step: removes what a crash left half-written, and moves aside the
// checkpoints after `last_own_step`, which are not this run's past.
void prepare_checkpoint_folder(const Path& checkpoints, int64_t last_own_step, Log& log);

// Removes the files that a save writes, and the folders that are empty then.
void remove_partial(const Path& partial);

// Records beside `folder`, if it is a run's checkpoint, that the run in `output` needs it.
void mark_as_needed(const Path& folder, const Path& output);

// The rest leave a checkpoint that is marked as needed, or that holds anything of the user's.

// The newest one before that step, if it is automatic.
std::optional<Path> replaceable_checkpoint(const Path& checkpoints, int64_t before_step);
// Removes that one for as long as there is one, and returns whether there was.
bool remove_automatic_checkpoints(const Path& checkpoints, int64_t before_step);
// Those of `spared_steps` stay too.
void keep_newest_checkpoints(const Path& checkpoints, int64_t count,
                             std::span<const int64_t> spared_steps);

// Once the export is whole: removes what only served to resume the run, and the folder if that was
// all.
void remove_recovery_files(const Path& checkpoints);

}  // namespace zerotrain
