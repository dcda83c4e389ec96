#pragma once

#include <cstdint>
#include <memory>

namespace zerotrain {

// The bytes of RAM that this process could still take: the least of what the host has available and
// what its control groups allow.
int64_t available_host_memory();

// The most RAM that this process has held.
int64_t peak_resident_memory();

// Zeroed pages, which cost nothing until they are touched; null if the system refuses.
std::shared_ptr<void> map_pages(int64_t bytes);

}  // namespace zerotrain
