#include "zero/buffer_pool.h"

#include <algorithm>
#include <numeric>

namespace zerotrain {

BufferAssignment assign_buffers(const std::vector<GroupLifetime>& lifetimes) {
  std::vector<size_t> largest_first(lifetimes.size());
  std::iota(largest_first.begin(), largest_first.end(), 0);
  std::ranges::stable_sort(largest_first, std::greater(),
                           [&](size_t i) { return lifetimes[i].size; });

  BufferAssignment plan{.buffer_of_group = std::vector<int>(lifetimes.size(), -1)};
  for (const GroupLifetime& lifetime : lifetimes) plan.group_sizes.push_back(lifetime.size);
  std::vector<GroupLifetime> taken;  // when each buffer is in use
  for (const size_t index : largest_first) {
    const GroupLifetime& lifetime = lifetimes[index];
    if (lifetime.size == 0) break;
    // Layers stay out of an embedding's far larger buffer. That costs one layer's memory, and a
    // tied embedding is then gathered once a step, not three times.
    const auto suits = [&](size_t buffer) {
      const GroupLifetime& uses = taken[buffer];
      return uses.size <= 2 * lifetime.size && uses.expert_parallel == lifetime.expert_parallel &&
             std::ranges::none_of(lifetime.time_steps, [&](int time_step) {
               return uses.time_steps.contains(time_step);
             });
    };
    size_t buffer = 0;
    while (buffer < taken.size() && !suits(buffer)) ++buffer;
    if (buffer == taken.size()) {
      plan.buffer_sizes.push_back(lifetime.size);
      taken.push_back(lifetime);
    }
    taken[buffer].time_steps.insert(lifetime.time_steps.begin(), lifetime.time_steps.end());
    plan.buffer_of_group[index] = static_cast<int>(buffer);
  }
  return plan;
}

}  // namespace zerotrain
