#include "comm/mesh.h"

#include <ATen/ops/from_blob.h>

#include <numeric>

namespace zerotrain {
namespace {

// NCCL is assumed to choose the same algorithm for all messages above this size.
constexpr int64_t kLargestTrialBytes = int64_t{256} << 20;

Backend choose_backend(Job& job, const Device& device, Backend wanted) {
  if (!device.aten().is_cpu()) {
    if (wanted == Backend::kAuto || wanted == Backend::kNccl) return Backend::kNccl;
    throw InputError("GPUs communicate through NCCL; leave out --backend, or add --device cpu");
  }
  if (wanted == Backend::kNccl) {
    throw InputError("NCCL needs GPUs, and these ranks are on the CPU; leave out --backend");
  }
  const bool one_host = job.is_on_one_host();
  if (wanted == Backend::kSharedMemory && !one_host) {
    throw InputError("ranks on different hosts cannot share memory; use --backend gloo");
  }
  if (wanted != Backend::kAuto) return wanted;
  return one_host ? Backend::kSharedMemory : Backend::kGloo;
}

// Without expert parallelism, the experts' state is sharded with the rest.
StateRanks expert_state_of(const MeshPosition& position, const MeshOptions& options) {
  return position.experts.size > 1 ? position.state(options.shard_size, /*of_experts=*/true)
                                   : StateRanks();
}

}  // namespace

std::vector<int> group_sizes(int ranks, int64_t most) {
  std::vector<int> sizes;
  for (int size = 1; size <= std::min<int64_t>(ranks, most); ++size) {
    if (ranks % size == 0) sizes.push_back(size);
  }
  return sizes;
}

MeshPosition MeshPosition::of(int rank, int ranks, Grid grid) {
  ZEROTRAIN_ASSERT(ranks % (grid.tensor * grid.sequence) == 0 &&
                   ranks % (grid.tensor * grid.experts) == 0);
  const MeshView world{rank, ranks};
  const MeshView data = world.across(grid.tensor);
  return {.tensor = world.within(grid.tensor),
          .data = data,
          .sequence = data.within(grid.sequence),
          .samples = data.across(grid.sequence),
          .experts = data.within(grid.experts)};
}

StateRanks MeshPosition::state(std::optional<int> shard_size, bool of_experts) const {
  const int size = shard_size.value_or(data.size);
  if (!of_experts) return {data, size};
  return {data.across(experts.size), size / std::gcd(size, experts.size)};
}

// A communicator has up to 24 channels of 12 MiB. Where an NVSwitch joins more than two GPUs, NVLS
// takes 256 MiB more.
int64_t nccl_device_bytes(const MeshOptions& options, int ranks) {
  const MeshPosition position = MeshPosition::of(0, ranks, options.grid);
  std::vector<int> sizes = {options.grid.tensor, options.grid.sequence, options.grid.experts,
                            ranks};
  for (const StateRanks& state :
       {position.state(options.shard_size), expert_state_of(position, options)}) {
    sizes.insert(sizes.end(),
                 {options.shards ? state.shard_size : 1, state.shard_size, state.replicas().size});
  }
  int64_t mebibytes = 0;
  for (const int size : sizes) mebibytes += (size > 1 ? 24 * 12 : 0) + (size > 2 ? 256 : 0);
  return mebibytes << 20;
}

Mesh::Mesh(Job& job, Device& device, const MeshOptions& options)
    : options_(options),
      position_(MeshPosition::of(job.rank(), job.size(), options.grid)),
      backend_(choose_backend(job, device, options.backend)),
      state_(connect(job, position_.state(options.shard_size), device, order_)),
      expert_state_(connect(job, expert_state_of(position_, options), device, unchecked_order_)),
      tensor_(connect(job, position_.tensor, device.compute(), unchecked_order_)),
      sequence_(connect(job, position_.sequence, device.compute(), unchecked_order_)),
      experts_(connect(job, position_.experts, device.compute(), unchecked_order_)),
      world_(connect(job, {job.rank(), job.size()}, device.compute(), order_)) {
  if (backend_ == Backend::kNccl) {
    if (job.size() > 1) connect_nccls_algorithms(device);
    return;
  }
  for (StateCommunicators* state : {&state_, &expert_state_}) {
    for (Communicator* ranks : {&state->gather, &state->reduce, &state->across_replicas})
      ranks->barrier(device);
  }
  for (Communicator* ranks : {&tensor_, &sequence_, &experts_, &world_}) ranks->barrier(device);
}

// NCCL picks an algorithm by the collective and its size. At an algorithm's first use, NCCL blocks
// and allocates buffers. So every communicator runs its collectives up front, at rising sizes.
void Mesh::connect_nccls_algorithms(Device& device) {
  const int64_t least = int64_t{2} * world().size();
  const int64_t most = std::max<int64_t>(
      std::min(options_.largest_message_bytes, kLargestTrialBytes) / sizeof(float), least);
  const std::shared_ptr<void> memory = device.allocate(most * int64_t{sizeof(float)});
  if (!memory) {
    throw CapacityError(
        "the GPU is out of memory before the run starts, with {} free. Use one that is idle",
        human_bytes(device.free_bytes()));
  }
  const Buffer all(
      at::from_blob(memory.get(), {most}, at::dtype(at::kFloat).device(device.aten())));
  for (int64_t count = least; count < 4 * most; count *= 4) {
    const Buffer message = all.slice({0, std::min(count, most) / least * least});
    const auto part_in = [&](const Communicator& ranks) {
      return message.slice(even_share(message.size(), ranks.size(), ranks.rank()));
    };
    for (StateCommunicators* state : {&state_, &expert_state_}) {
      if (options_.shards) {
        state->gather.all_gather(message, part_in(state->gather));
        state->reduce.reduce_scatter(part_in(state->reduce), message);
      } else {
        state->reduce.all_reduce(message);
      }
      state->across_replicas.all_reduce(message);
    }
    for (Communicator* ranks : {&tensor_, &sequence_, &experts_, &world_}) {
      ranks->all_reduce(message);
      ranks->all_gather(message, part_in(*ranks));
    }
    for (Communicator* ranks : {&sequence_, &experts_}) {
      const int64_t half = message.size() / 2;
      const RowCounts each(ranks->size(), half / ranks->size());
      if (ranks->size() > 1)
        ranks->all_to_all(message.slice({0, half}), each, message.slice({half, 2 * half}), each);
    }
  }
  all.wait();
}

Communicator Mesh::connect(Job& job, MeshView ranks, Stream& stream, IssueOrder& order) {
  Group group{.index = ranks.rank};
  for (int i = 0; i < ranks.size; ++i)
    group.ranks.push_back(job.rank() + (i - ranks.rank) * ranks.stride);
  std::shared_ptr<Transport> transport;
  if (group.size() > 1) {
    transport = backend_ == Backend::kNccl   ? make_nccl_transport(job, group)
                : backend_ == Backend::kGloo ? make_gloo_transport(job, group)
                                             : make_shared_memory_transport(job, group);
    job.watch(transport);
  }
  return {group, stream, transport, order, connected_++};
}

StateCommunicators Mesh::connect(Job& job, const StateRanks& ranks, Device& device,
                                 IssueOrder& order) {
  return {connect(job, ranks.shards(), device.gather(), order),
          connect(job, ranks.shards(), device.reduce(), order),
          connect(job, ranks.replicas(), device.reduce(), order)};
}

}  // namespace zerotrain
