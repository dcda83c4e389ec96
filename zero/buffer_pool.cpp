#include "zero/buffer_pool.h"

#include <algorithm>
#include <numeric>

namespace zerotrain {

BufferAssignment assign_buffers(const std::vector<GroupLifetime>& tenants) {
  std::vector<size_t> largest_first(tenants.size());
  std::iota(largest_first.begin(), largest_first.end(), 0);
  std::ranges::stable_sort(largest_first, std::greater(),
                           [&](size_t i) { return tenants[i].size; });

  BufferAssignment plan{.buffer_of_group = std::vector<int>(tenants.size(), -1)};
  for (const GroupLifetime& tenant : tenants) plan.group_sizes.push_back(tenant.size);
  std::vector<std::set<int>> taken;  // the moments of each slot
  for (const size_t index : largest_first) {
    const GroupLifetime& tenant = tenants[index];
    if (tenant.size == 0) break;
    // Layers stay out of an embedding's far larger slot. That costs one layer's memory, and a tied
    // embedding is then gathered once a step, not three times.
    const auto suits = [&](size_t slot) {
      return plan.buffer_sizes[slot] <= 2 * tenant.size &&
             std::ranges::none_of(tenant.moments,
                                  [&](int moment) { return taken[slot].contains(moment); });
    };
    size_t slot = 0;
    while (slot < taken.size() && !suits(slot)) ++slot;
    if (slot == taken.size()) {
      plan.buffer_sizes.push_back(tenant.size);
      taken.emplace_back();
    }
    taken[slot].insert(tenant.moments.begin(), tenant.moments.end());
    plan.buffer_of_group[index] = static_cast<int>(slot);
  }
  return plan;
}

}  // namespace zerotrain
