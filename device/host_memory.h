#pragma once

#include <cstdint>
#include <memory>
#include <optional>

namespace zerotrain {

// The bytes of RAM that this process could still take: the least of what the host has available and
// what its control groups allow.
int64_t available_host_memory();

// The most RAM that this process has held.
int64_t peak_resident_memory();

// How many processes the kernel has killed for want of memory since it started.
int64_t oom_kill_count();

// The bytes that are free in /dev/shm, if that exists.
std::optional<int64_t> free_shared_memory();

// Zeroed pages, which cost nothing until they are touched; null if the system refuses.
std::shared_ptr<void> map_pages(int64_t bytes);

}  // namespace zerotrain
