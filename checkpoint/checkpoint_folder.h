// The folder that holds a run's checkpoints. "step-N" is always whole: one is written as
// "step-N.partial", and takes that name again before it is deleted.
#pragma once

#include <map>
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

// Those of `spared_steps` stay too, and so does one that holds anything of the user's.
void keep_newest_checkpoints(const Path& checkpoints, int64_t count,
                             std::span<const int64_t> spared_steps);

}  // namespace zerotrain
