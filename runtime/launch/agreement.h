// Checks at start that the ranks were given the same job.
#pragma once

#include "comm/job/job.h"
#include "core/json.h"

namespace zerotrain {

// These are collective, and throw InputError that names the ranks and what differs.

// The facts go by name.
void check_same(const Json& facts, Job& job);
// That all hosts see one folder there. It leaves nothing behind.
void check_shared_folder(const Path& folder, Job& job);

}  // namespace zerotrain
