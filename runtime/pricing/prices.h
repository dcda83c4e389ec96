// Estimates of the time that one piece of work takes on a GPU that does nothing else.
#pragma once

#include <cstdint>

#include "runtime/pricing/hardware.h"

namespace zerotrain::pricing {

struct Price {
  double seconds = 0;
  double flops = 0;
  double bytes = 0;
  // The part of the GPU that the work takes from other streams while it runs.
  double gpu_share = 1;

  // Adds work that follows on the same stream.
  Price& operator+=(const Price& next);
};

// `batch` times, a matrix of m by k is multiplied by one of k by n.
struct Matmul {
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  int64_t batch = 1;
  int input_bytes = 2;  // of an element
  int output_bytes = 2;
  bool accumulates = false;  // onto what the output holds
  bool aligned = true;       // whether each matrix's rows are aligned to 16 bytes
  bool tf32 = false;
  bool grouped = false;  // whether the batch's sizes are read on the GPU, as for an MoE's experts
  int tile = 64;         // the rows and the columns are padded to a multiple of this
};

Price price_of(const Matmul& matmul, const Hardware& gpu);

struct Attention {
  enum class Kernel : uint8_t { kFlash, kCudnn, kMemoryEfficient };

  Kernel kernel = Kernel::kFlash;
  bool backward = false;
  double queries = 0;  // over all sequences and heads
  double scores = 0;   // the pairs of a query and a key that the mask leaves
  int64_t head_size = 128;
  double bytes = 0;
};

Price price_of(const Attention& attention, const Hardware& gpu);

// A library's kernels that only move memory, such as elementwise ones and reductions.
struct MemoryBound {
  double bytes = 0;
  int64_t launches = 1;
  // The elements whose addresses are computed one by one, since they cannot be loaded as vectors.
  double strided_elements = 0;
};

Price price_of(const MemoryBound& kernels, const Hardware& gpu);

// A kernel whose compiled code is known.
struct CompiledKernel {
  int64_t blocks = 1;
  int threads = 1;    // of a block, as are all the figures below but `bytes`
  int registers = 0;  // of a thread
  int64_t shared_bytes = 0;
  double cycles = 0;        // from start to end, if the block had a multiprocessor to itself
  double instructions = 0;  // summed over the warps
  double cache_lines = 0;   // of L1 and shared memory that accesses touch, summed over the warps
  double tensor_flops = 0;
  double bytes = 0;  // that the whole grid moves
};

// How many of the kernel's blocks fit on one multiprocessor at once.
int resident_blocks(const CompiledKernel& kernel, const Hardware& gpu);
Price price_of(const CompiledKernel& kernel, const Hardware& gpu);

// A copy between the host and the GPU, in either direction.
struct HostCopy {
  double bytes = 0;
};

Price price_of(const HostCopy& copy, const Hardware& gpu);

// The part of the GPU that a collective takes from other streams. It is assumed.
constexpr double kCollectiveGpuShare = 0.15;

struct Collective {
  double bytes = 0;  // of the unsharded buffer
  int ranks = 1;
  int rounds = 1;  // around the ring: an all-reduce takes two
};

Price price_of(const Collective& collective, const Hardware& gpu);

}  // namespace zerotrain::pricing
