#pragma once

#include <cstdint>
#include <set>
#include <vector>

namespace zerotrain {

// Something that needs `size` elements at certain moments, and none otherwise.
struct Tenant {
  int64_t size = 0;
  std::set<int> moments;
};

struct SlotPlan {
  std::vector<int64_t> slot_sizes;
  std::vector<int64_t> tenant_sizes;
  std::vector<int> slot_of_tenant;  // -1 for one of size 0
};

// Gives each tenant a fixed slot, shared only with tenants that are never there at the same moment.
SlotPlan assign_slots(const std::vector<Tenant>& tenants);

}  // namespace zerotrain
