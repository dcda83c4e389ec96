#include "comm/mesh.h"

namespace zerotrain {
namespace {

Group strided_group(int first, int stride, int size, int index) {
  Group group{.index = index};
  for (int i = 0; i < size; ++i) group.ranks.push_back(first + i * stride);
  return group;
}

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

GridPosition GridPosition::of(int rank, int size, int tensor_size) {
  ZEROTRAIN_ASSERT(tensor_size > 0 && size % tensor_size == 0);
  return {.tensor_rank = rank % tensor_size,
          .tensor_size = tensor_size,
          .data_rank = rank / tensor_size,
          .data_size = size / tensor_size};
}

Mesh::Mesh(Job& job, Device& device, int tensor_size, Backend backend,
           std::optional<int> shard_size)
    : position_(GridPosition::of(job.rank(), job.size(), tensor_size)),
      backend_(choose_backend(job, device, backend)) {
  const GridPosition& at = position_;
  const int shards = shard_size.value_or(at.data_size);
  const int shard = at.data_rank % shards;
  const Group sharing = strided_group(job.rank() - shard * tensor_size, tensor_size, shards, shard);
  connect(job, sharing, device.gather(), order_);
  connect(job, sharing, device.reduce(), order_);
  connect(job, strided_group(at.data_rank * tensor_size, 1, tensor_size, at.tensor_rank),
          device.compute(), tensor_order_);
  connect(job, strided_group(0, 1, job.size(), job.rank()), device.compute(), order_);
  const int copy_ranks = shards * tensor_size;
  connect(job,
          strided_group(job.rank() % copy_ranks, copy_ranks, at.data_size / shards,
                        at.data_rank / shards),
          device.reduce(), order_);

  // NCCL connects at a communicator's first use, and blocks while it does.
  for (Communicator& communicator : communicators_) communicator.barrier(device);
}

void Mesh::connect(Job& job, const Group& group, Stream& stream, IssueOrder& order) {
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
