// Catches the host where it touches device memory, or pinned memory that a GPU may be using.
#pragma once

#include "tests/simulator/gpu/uses.h"

namespace simulator {

void catch_host_accesses();

// Protects pinned memory that a GPU has used, so that the host's next access to it is checked.
void guard_from_host(Addresses pinned);

}  // namespace simulator
