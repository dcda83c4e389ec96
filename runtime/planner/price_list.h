// The estimated seconds of a block's work and of a transfer, on one rank of a run.
#pragma once

#include "runtime/planner/footprint.h"
#include "runtime/pricing/prices.h"

namespace zerotrain {

struct BlockSeconds {
  double forward = 0;
  double backward = 0;  // with what it recomputes
};

class PriceList {
 public:
  PriceList(const pricing::Hardware& hardware, const Workload& workload,
            const MemorySettings& settings);

  // For one tile of `tokens`. The block's own collectives are included, since it waits for them.
  BlockSeconds of_block(const Cost& cost, int64_t tokens) const;

  // `bytes` is the size of the unsharded buffer.
  double of_ring(MeshView ranks, int64_t bytes, int laps = 1) const;
  // A kernel that reads and writes `bytes` of the device's memory.
  double of_kernel(int64_t bytes) const;
  // The host's work on `bytes` that lie in RAM or on disk.
  double of_host_work(int64_t bytes, Memory memory) const;
  // A copy between the device and RAM or the disk.
  double of_copy(int64_t bytes, Memory memory) const;

 private:
  // How long the device works, and how many launches the host needs for that.
  struct Kernels {
    Kernels& operator+=(const Kernels& more);
    double elapsed() const;

    double seconds = 0;
    double launches = 0;
  };

  Kernels of_matmul(const Operations::Matmul& projection, pricing::Matmul shape) const;
  Kernels of_forward(const Operations::Matmul& projection) const;
  Kernels of_backward(const Operations::Matmul& projection) const;
  Kernels of_attention(const Operations::Attention& attention, int64_t tokens, bool backward) const;
  Kernels of_elementwise(int64_t bytes, int64_t launches) const;
  double of_all_to_all(MeshView ranks, int64_t bytes) const;
  double of_collectives(const Cost& cost, int64_t Cost::Collectives::* bytes) const;
  double between_hosts(MeshView ranks, int64_t bytes, int senders) const;

  const pricing::Hardware& hardware_;
  const Workload& workload_;
  const MemorySettings& settings_;
  MeshPosition position_;
  int element_bytes_;
};

}  // namespace zerotrain
