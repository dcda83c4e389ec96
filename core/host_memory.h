#pragma once

#include <cstdint>

namespace zerotrain {

// The bytes of RAM that this process could still take: the least of what the host has available and
// what its control groups allow.
int64_t available_host_memory();

}  // namespace zerotrain
