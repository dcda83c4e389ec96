// Checks at start that the ranks were given the same job.
#pragma once

#include "comm/job/job.h"
#include "core/json.h"

namespace zerotrain {

// Both checks are collective, and throw an InputError that names the ranks and what differs.

// Checks that every rank has the same `facts`, a JSON object that is compared key by key.
void check_same(const Json& facts, Job& job);
// Checks that `folder` is on a file system that all hosts share. It leaves no file behind.
void check_shared_folder(const Path& folder, Job& job);

}  // namespace zerotrain
