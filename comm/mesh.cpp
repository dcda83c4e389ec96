#include "comm/mesh.h"

#include <ATen/ops/from_blob.h>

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

}  // namespace

MeshPosition MeshPosition::of(int rank, int ranks, int tensor_size) {
  ZEROTRAIN_ASSERT(tensor_size > 0 && ranks % tensor_size == 0);
  const MeshView world{rank, ranks};
  const MeshView data_parallel = world.across(tensor_size);
  return {.tensor = world.within(tensor_size), .samples = data_parallel, .state = data_parallel};
}

// A communicator has up to 24 channels of 12 MiB. Where an NVSwitch joins more than two GPUs, NVLS
// takes 256 MiB more.
int64_t nccl_device_bytes(const MeshOptions& options, int ranks) {
  const int data_size = ranks / options.tensor_size;
  const int shards = options.shard_size.value_or(data_size);
  int64_t mebibytes = 0;
  for (const int size :
       {options.shards ? shards : 1, shards, options.tensor_size, ranks, data_size / shards})
    mebibytes += (size > 1 ? 24 * 12 : 0) + (size > 2 ? 256 : 0);
  return mebibytes << 20;
}

Mesh::Mesh(Job& job, Device& device, const MeshOptions& options)
    : options_(options),
      position_(MeshPosition::of(job.rank(), job.size(), options.tensor_size)),
      backend_(choose_backend(job, device, options.backend)) {
  const int shards = options.shard_size.value_or(position_.state.size);
  connect(job, position_.state.within(shards), device.gather(), order_);
  connect(job, position_.state.within(shards), device.reduce(), order_);
  connect(job, position_.tensor, device.compute(), tensor_order_);
  connect(job, {job.rank(), job.size()}, device.compute(), order_);
  connect(job, position_.state.across(shards), device.reduce(), order_);

  if (backend_ != Backend::kNccl) {
    for (Communicator& communicator : communicators_) communicator.barrier(device);
  } else if (job.size() > 1) {
    connect_nccls_algorithms(device);
  }
}

// NCCL picks an algorithm by the collective and its size. At an algorithm's first use, NCCL blocks
// and allocates buffers. So every communicator runs its collectives up front, at rising sizes.
void Mesh::connect_nccls_algorithms(Device& device) {
  const int64_t least = world().size();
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
    if (options_.shards) {
      gather().all_gather(message, part_in(gather()));
      reduce().reduce_scatter(part_in(reduce()), message);
    } else {
      reduce().all_reduce(message);
    }
    across_replicas().all_reduce(message);
    for (Communicator* ranks : {&tensor(), &world()}) {
      ranks->all_reduce(message);
      ranks->all_gather(message, part_in(*ranks));
    }
  }
  all.wait();
}

void Mesh::connect(Job& job, MeshView ranks, Stream& stream, IssueOrder& order) {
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
  communicators_.emplace_back(group, stream, transport, order,
                              static_cast<int>(communicators_.size()));
}

}  // namespace zerotrain
