#pragma once

#include <cstdint>
#include <set>
#include <vector>

namespace zerotrain {

// A parameter group needs a buffer of `size` elements at these time steps, and none at others.
struct GroupLifetime {
  int64_t size = 0;
  std::set<int> time_steps;
  // Such groups differ in size from rank to rank, so they share buffers only with each other. The
  // others then get the same buffers on every rank, and so the same all-gathers.
  bool expert_parallel = false;
};

struct BufferAssignment {
  std::vector<int64_t> buffer_sizes;
  std::vector<int64_t> group_sizes;
  std::vector<int> buffer_of_group;  // -1 for a group of size 0
};

// Gives each group a fixed buffer. Groups share a buffer only if they have no time step in common.
BufferAssignment assign_buffers(const std::vector<GroupLifetime>& lifetimes);

}  // namespace zerotrain
