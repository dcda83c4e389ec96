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

// A rank's place in the grid of tensor-parallel by data-parallel ranks. The ranks of a
// tensor-parallel group are neighbours, so they tend to share a host.
struct GridPosition {
  int tensor_rank = 0;
  int tensor_size = 1;
  int data_rank = 0;
  int data_size = 1;

  static GridPosition of(int rank, int size, int tensor_size);
};

struct MeshOptions {
  int tensor_size = 1;
  Backend backend = Backend::kAuto;
  // State is sharded among this many neighbouring data-parallel ranks; by default among all.
  std::optional<int> shard_size;
  bool shards = true;  // false at stage 0, which gathers nothing and all-reduces its gradients
  int64_t largest_message_bytes = 0;  // about

  bool operator==(const MeshOptions&) const = default;
};

// An estimate of what NCCL takes on each GPU for such a mesh of `ranks`.
int64_t nccl_device_bytes(const MeshOptions& options, int ranks);

// The communicators that an engine uses. Each stream has its own, since a communicator runs one
// collective at a time. Construction is collective, and returns with all of them connected.
class Mesh {
 public:
  Mesh(Job& job, Device& device, const MeshOptions& options = {});

  const MeshOptions& options() const { return options_; }
  const GridPosition& position() const { return position_; }
  Backend backend() const { return backend_; }

  // Among the ranks that share one copy of the state, on the streams of these names.
  Communicator& gather() { return communicators_[0]; }
  Communicator& reduce() { return communicators_[1]; }
  // On the compute stream.
  Communicator& tensor() { return communicators_[2]; }
  Communicator& world() { return communicators_[3]; }
  // Among those that hold the same shard of each copy, on the reduce stream.
  Communicator& across_copies() { return communicators_[4]; }

  // Equal on all data-parallel replicas. It leaves out tensor-parallel collectives, whose number
  // depends on each group's own batch.
  const IssueOrder& issue_order() const { return order_; }

 private:
  void connect(Job& job, const Group& group, Stream& stream, IssueOrder& order);
  void connect_nccls_algorithms(Device& device);

  MeshOptions options_;
  GridPosition position_;
  Backend backend_;
  IssueOrder order_;
  IssueOrder tensor_order_;
  std::deque<Communicator> communicators_;
};

}  // namespace zerotrain
