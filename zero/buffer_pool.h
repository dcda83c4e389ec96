#pragma once

#include <cstdint>
#include <set>
#include <vector>

namespace zerotrain {

// Something that needs `size` elements at certain moments, and none otherwise.
struct GroupLifetime {
  int64_t size = 0;
  std::set<int> moments;
};

struct BufferAssignment {
  std::vector<int64_t> buffer_sizes;
  std::vector<int64_t> group_sizes;
  std::vector<int> buffer_of_group;  // -1 for one of size 0
};

// Gives each tenant a fixed slot, shared only with tenants that are never there at the same moment.
BufferAssignment assign_buffers(const std::vector<GroupLifetime>& tenants);

}  // namespace zerotrain
