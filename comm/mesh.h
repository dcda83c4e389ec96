#pragma once

#include <deque>

#include "comm/communicator.h"
#include "comm/job/job.h"
#include "device/device.h"

namespace zerotrain {

enum class Backend : uint8_t {
  kAuto,  // NCCL for GPUs; for CPU ranks shared memory on one host, else Gloo
  kSharedMemory,
  kGloo,
  kNccl,
};

// A set of the job's ranks that lie `stride` apart, and this rank's place in it.
struct MeshView {
  int rank = 0;
  int size = 1;
  int stride = 1;

  // Divides the set into groups of `group_size` neighbours, and returns this rank's group.
  MeshView within(int group_size) const { return {rank % group_size, group_size, stride}; }
  // Divides the set into groups of `group_size` neighbours, and returns the ranks that have the
  // same place in their group as this rank.
  MeshView across(int group_size) const {
    return {rank / group_size, size / group_size, stride * group_size};
  }
};

// The job's ranks, by what they have in common with this one. Code asks for the view that it means,
// even where two views hold the same ranks.
struct MeshPosition {
  static MeshPosition of(int rank, int ranks, int tensor_size);

  // The ranks that divide each layer's weights among them and see the same samples. They are
  // neighbours, so they tend to share a host.
  MeshView tensor;
  // The ranks that divide a step's samples among them.
  MeshView samples;
  // The ranks that hold the same tensor-parallel part, and so sum its gradients. ZeRO shards the
  // part's state `within` groups of these ranks, and replicates it `across` the groups.
  MeshView state;
};

struct MeshOptions {
  int tensor_size = 1;
  Backend backend = Backend::kAuto;
  // State is sharded among this many neighbouring data-parallel ranks; by default among all.
  std::optional<int> shard_size;
  bool shards = true;  // false at stage 0, which gathers nothing and all-reduces its gradients
  int64_t largest_message_bytes = 0;  // an estimate

  bool operator==(const MeshOptions&) const = default;
};

// An estimate of the memory that NCCL takes on each GPU, for a mesh of `ranks` ranks.
int64_t nccl_device_bytes(const MeshOptions& options, int ranks);

// The communicators that an engine uses. Each stream has its own, since a communicator runs one
// collective at a time. Construction is collective, and returns with all of them connected.
class Mesh {
 public:
  Mesh(Job& job, Device& device, const MeshOptions& options = {});

  const MeshOptions& options() const { return options_; }
  const MeshPosition& position() const { return position_; }
  Backend backend() const { return backend_; }

  // `gather` and `reduce` span the ranks that shard one replica of the state. Each runs on the
  // stream of its name.
  Communicator& gather() { return communicators_[0]; }
  Communicator& reduce() { return communicators_[1]; }
  // `tensor` and `world` run on the compute stream.
  Communicator& tensor() { return communicators_[2]; }
  Communicator& world() { return communicators_[3]; }
  // Spans the ranks that hold the same shard of each replica, on the reduce stream.
  Communicator& across_replicas() { return communicators_[4]; }

  // The order is equal on all data-parallel ranks. It leaves out tensor-parallel collectives, whose
  // number depends on each group's own batch.
  const IssueOrder& issue_order() const { return order_; }

 private:
  void connect(Job& job, MeshView ranks, Stream& stream, IssueOrder& order);
  void connect_nccls_algorithms(Device& device);

  MeshOptions options_;
  MeshPosition position_;
  Backend backend_;
  IssueOrder order_;
  IssueOrder tensor_order_;
  std::deque<Communicator> communicators_;
};

}  // namespace zerotrain
