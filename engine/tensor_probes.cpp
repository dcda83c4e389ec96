#include "engine/tensor_probes.h"

#include <ATen/ops/zeros.h>

#include <cmath>

#include "zero/transfer.h"

namespace zerotrain {

std::vector<int> groups_holding(const Layout& layout, const std::string& tensor) {
  const auto has_part = [&](const Parameter& parameter) {
    return std::ranges::count(parameter.pieces, tensor, &Slice::tensor) > 0;
  };
  std::vector<int> groups;
  for (int g = 0; g < std::ssize(layout.groups); ++g) {
    if (std::ranges::any_of(layout.groups[g].parameters, has_part)) groups.push_back(g);
  }
  return groups;
}

at::Tensor gather_tensor(const TensorSpec& tensor, std::vector<LocalShard> local_shards,
                         MemoryTracker& memory_tracker, Communicator& world) {
  std::erase_if(local_shards, [&](const LocalShard& local_shard) {
    return local_shard.slice.tensor != tensor.name;
  });
  const at::Tensor own = at::zeros(tensor.shape, at::kFloat);
  drain_shards(
      local_shards,
      [&](const Slice& slice, DType dtype, const void* values) {
        for (const SharedRun& run : overlap(slice, Slice::whole(tensor.name, tensor.shape))) {
          convert(static_cast<const std::byte*>(values) + run.in_first * size_of(dtype), dtype,
                  own.data_ptr<float>() + run.in_second, DType::kFp32, run.length);
        }
      },
      memory_tracker);
  const Buffer sum(own.to(memory_tracker.device().aten()));
  world.all_reduce(sum);
  sum.wait();
  return sum.tensor().cpu();
}

bool all_finite(const void* values, int64_t count, DType dtype) {
  const auto [least, most] = host_view(const_cast<void*>(values), count, dtype).aminmax();
  return std::isfinite(least.item<double>()) && std::isfinite(most.item<double>());
}

std::string last_non_finite_gradient(const Layout& layout, const ShardedOptimizer& optimizer,
                                     MemoryTracker& memory_tracker, Job& job) {
  std::string last;  // "<block number> <tensor>", so that the greatest string is the last
  for (int g = static_cast<int>(layout.groups.size()) - 1; g >= 0; --g) {
    const std::string block = formatted("{:09}", layout.groups[g].blocks.front());
    if (last.substr(0, block.size()) > block) break;
    drain_shards(
        optimizer.unique_gradients(g),
        [&](const Slice& slice, DType dtype, const void* values) {
          if (!all_finite(values, slice.size(), dtype))
            last = std::max(last, formatted("{} {}", block, slice.tensor));
        },
        memory_tracker);
  }
  last = std::ranges::max(job.exchange(last));
  return last.substr(last.find(' ') + 1);
}

}  // namespace zerotrain
