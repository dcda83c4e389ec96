#pragma once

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

// How many ranks divide each layer's weights, each sample's tokens, and each layer's experts.
struct Grid {
  int tensor = 1;
  int sequence = 1;
  int experts = 1;

  auto operator<=>(const Grid&) const = default;
};

// The sizes of the groups into which `ranks` ranks can be divided, up to `most`.
std::vector<int> group_sizes(int ranks, int64_t most = INT64_MAX);

// The ranks that hold the same parameters, and so sum their gradients. ZeRO shards the parameters'
// state within groups of `shard_size` neighbours, and replicates it across the groups.
struct StateRanks {
  MeshView shards() const { return all.within(shard_size); }
  MeshView replicas() const { return all.across(shard_size); }

  MeshView all;
  int shard_size = 1;
};

// The job's ranks, by what they have in common with this one. Code asks for the view that it means,
// even where two views hold the same ranks.
struct MeshPosition {
  static MeshPosition of(int rank, int ranks, Grid grid = {});

  Grid grid() const { return {tensor.size, sequence.size, experts.size}; }
  int rank() const { return tensor.size * data.rank + tensor.rank; }
  int ranks() const { return tensor.size * data.size; }
  // Whether this is the first of the ranks that see the same samples, and so get the same loss.
  bool leads() const { return tensor.rank == 0 && sequence.rank == 0; }
  // `shard_size` counts data-parallel ranks, and is all of them by default. The experts that
  // expert parallelism has divided are sharded only as much further as makes up that size.
  StateRanks state(std::optional<int> shard_size, bool of_experts = false) const;

  // The ranks that divide each layer's weights among them. They are neighbours, so they tend to
  // share a host.
  MeshView tensor;
  // The data-parallel ranks, which hold the same tensor-parallel part. The views below are of
  // these.
  MeshView data;
  // The ranks that divide the tokens of the same samples among them.
  MeshView sequence;
  // The ranks that divide a step's samples among them.
  MeshView samples;
  // The ranks that divide each layer's experts among them.
  MeshView experts;
};

struct MeshOptions {
  Grid grid;
  Backend backend = Backend::kAuto;
  std::optional<int> shard_size;  // see MeshPosition::state
  bool shards = true;  // false at stage 0, which gathers nothing and all-reduces its gradients
  int64_t largest_message_bytes = 0;  // an estimate

  bool operator==(const MeshOptions&) const = default;
};

// An estimate of the memory that NCCL takes on each GPU, for a mesh of `ranks` ranks.
int64_t nccl_device_bytes(const MeshOptions& options, int ranks);

// The communicators of some StateRanks. `gather` and `reduce` span the shards of one replica, and
// each runs on the stream of its name. `across_replicas` runs on the reduce stream.
struct StateCommunicators {
  Communicator gather;
  Communicator reduce;
  Communicator across_replicas;
};

// The communicators that an engine uses. Each stream has its own, since a communicator runs one
// collective at a time. Construction is collective, and returns with all of them connected.
class Mesh {
 public:
  Mesh(Job& job, Device& device, const MeshOptions& options = {});

  const MeshOptions& options() const { return options_; }
  const MeshPosition& position() const { return position_; }
  Backend backend() const { return backend_; }

  StateCommunicators& state(bool of_experts = false) { return of_experts ? expert_state_ : state_; }
  // The ranks that form a pipeline in generation. They borrow the all-gathers' connections, which
  // are idle then.
  Communicator pipeline() {
    return state(position_.experts.size > 1).gather.counted_in(unchecked_order_);
  }
  // These four run on the compute stream.
  Communicator& tensor() { return tensor_; }
  Communicator& sequence() { return sequence_; }
  Communicator& experts() { return experts_; }
  Communicator& world() { return world_; }

  // The order is equal on all data-parallel ranks. It leaves out the collectives whose number
  // depends on a rank's own batch or its own experts.
  const IssueOrder& issue_order() const { return order_; }

 private:
  Communicator connect(Job& job, MeshView ranks, Stream& stream, IssueOrder& order);
  StateCommunicators connect(Job& job, const StateRanks& ranks, Device& device, IssueOrder& order);
  void connect_nccls_algorithms(Device& device);

  MeshOptions options_;
  MeshPosition position_;
  Backend backend_;
  IssueOrder order_;
  IssueOrder unchecked_order_;
  int connected_ = 0;
  StateCommunicators state_;
  StateCommunicators expert_state_;
  Communicator tensor_;
  Communicator sequence_;
  Communicator experts_;
  Communicator world_;
};

}  // namespace zerotrain
