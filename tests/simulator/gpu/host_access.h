// Catches the host where it touches device memory, or pinned memory that a card may be using.
#pragma once

#include "tests/simulator/gpu/uses.h"

namespace simulator {

void catch_host_accesses();

// After a card's use of pinned memory: the host's next access is checked against it.
void guard_from_host(Addresses pinned);

}  // namespace simulator
