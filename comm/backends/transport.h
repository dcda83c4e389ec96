// The part of a communicator that differs between backends.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "device/aten.h"

namespace zerotrain {

class Job;

// Some of a job's ranks, in the order of their numbers within the group.
struct Group {
  std::vector<int> ranks;
  int index = 0;  // this rank's number within the group

  int size() const { return static_cast<int>(ranks.size()); }
};

// How many rows each rank of a group sends to this one, or gets from it.
using RowCounts = std::vector<int64_t>;

// A tensor that is the rows of a group's ranks, end to end.
struct RowsByRank {
  Tensors parts() const { return rows.split_with_sizes(counts); }

  at::Tensor rows;
  RowCounts counts;
};

// Collectives on contiguous tensors, called from a stream's work: a CPU backend blocks, and NCCL
// enqueues on that stream. `unsharded` has an equal part for each rank, and `part` may be this
// rank's part of it. A reduce-scatter may overwrite `unsharded`.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void all_gather(const at::Tensor& unsharded, const at::Tensor& part) = 0;
  virtual void reduce_scatter(const at::Tensor& part, const at::Tensor& unsharded) = 0;
  virtual void all_reduce(const at::Tensor& values) = 0;
  virtual void broadcast(const at::Tensor& values, int root) = 0;
  virtual void all_to_all(const RowsByRank& received, const RowsByRank& sent) = 0;

  // Launches the collectives in `calls` together, where the backend can. None of them may need
  // another's result.
  virtual void in_one_launch(const std::function<void()>& calls) { calls(); }

  // Called by the job's watchdog thread. Throws an error that the backend met in the background.
  virtual void check_health() {}
};

// An allowance for what NCCL may put in /dev/shm for each rank.
constexpr int64_t kNcclSharedBytesARank = int64_t{128} << 20;

bool built_with_gloo();
// The version of the loaded NCCL library; nothing in a build without CUDA.
std::optional<std::string> nccl_version();

// Creating a transport is collective: every rank of the job passes the group that it belongs to.
std::shared_ptr<Transport> make_shared_memory_transport(Job& job, const Group& group);
std::shared_ptr<Transport> make_gloo_transport(Job& job, const Group& group);
std::shared_ptr<Transport> make_nccl_transport(Job& job, const Group& group);

// Aborts the collectives of the NCCL transports in the list. Other transports need no abort, since
// they poll the job's cancellation. Returns within seconds, even if NCCL hangs.
void abort_nccl(const std::vector<std::shared_ptr<Transport>>& transports);

}  // namespace zerotrain
