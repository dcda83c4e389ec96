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
  int index = 0;  // of this rank

  int size() const { return static_cast<int>(ranks.size()); }
};

// Collectives on contiguous tensors, called from a stream's work: a CPU backend blocks, and NCCL
// enqueues on that stream. `whole` has an equal part for each rank, and `part` may be this rank's
// part of it. A reduce-scatter may overwrite `whole`.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void all_gather(const at::Tensor& whole, const at::Tensor& part) = 0;
  virtual void reduce_scatter(const at::Tensor& part, const at::Tensor& whole) = 0;
  virtual void all_reduce(const at::Tensor& values) = 0;
  virtual void broadcast(const at::Tensor& values, int root) = 0;

  // Has the collectives of `calls` start together, where the backend can. None may need another's
  // result.
  virtual void in_one_launch(const std::function<void()>& calls) { calls(); }

  // Called by the job's watchdog thread. Throws an error that the backend met in the background.
  virtual void check_health() {}
};

// An allowance for what NCCL may put in /dev/shm.
constexpr int64_t kNcclSharedBytesARank = int64_t{128} << 20;

bool built_with_gloo();
// Of the library that is loaded; nothing in a build without CUDA.
std::optional<std::string> nccl_version();

// Every rank of the job calls these together, each with the group that it belongs to.
std::shared_ptr<Transport> make_shared_memory_transport(Job& job, const Group& group);
std::shared_ptr<Transport> make_gloo_transport(Job& job, const Group& group);
std::shared_ptr<Transport> make_nccl_transport(Job& job, const Group& group);

// Ends the collectives of NCCL's transports among these; the others poll the job's cancellation.
// Returns within seconds, even if NCCL does not.
void abort_nccl(const std::vector<std::shared_ptr<Transport>>& transports);

}  // namespace zerotrain
