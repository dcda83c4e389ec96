// The GPUs that have prices. All figures are in seconds, bytes and FLOPs, unless they say
// otherwise.
#pragma once

#include <array>
#include <span>
#include <string_view>

namespace zerotrain::pricing {

struct Multiprocessors {
  int count;
  double hertz;
  int most_threads;  // resident on one multiprocessor, as are the next two
  int most_blocks;
  int shared_bytes;
};

struct MemorySystem {
  double bytes;
  double bandwidth;  // that a streaming kernel reaches
  int l1_cycles;     // the latency of a load that hits L1
  int l2_cycles;
  int dram_cycles;
};

struct MatmulRates {
  double sustained;  // in 16 bits, on large matrices, at the power limit
  double fp32;       // without tensor cores
  // A tile's prologue and epilogue cost as much as this many more steps of the inner dimension.
  double inner_overhead;
  double fp8 = 0;  // sustained, with a scale for each row; 0 if the GPU has no FP8
  double fp8_inner_overhead = 0;
};

struct AttentionRates {
  double forward;  // of the fastest kernel, with heads of 128, on endless sequences
  // A query costs as much as if it had this many more keys, and a head this many more elements.
  double keys_overhead;
  double head_overhead;
  double flash_slowdown;  // of LibTorch's FlashAttention-2, against the fastest kernel
  double cudnn_slowdown;
};

struct Link {
  double latency;
  double bandwidth;  // in one direction
};

struct Hardware {
  std::string_view name;
  int capability;
  double peak_flops;      // dense, in 16 bits with fp32 sums
  double kernel_seconds;  // the least that a kernel takes
  Multiprocessors multiprocessors;
  MemorySystem memory;
  MatmulRates matmul;
  AttentionRates attention;
  Link to_host;
  std::array<Link, 3> rings;  // NCCL's, on 2, 4 and 8 GPUs of one host
};

std::span<const Hardware> all_hardware();

// The GPU whose name is in `device_name`, as "h100" is in "NVIDIA H100 80GB HBM3"; null if none is.
const Hardware* hardware_in(std::string_view device_name);

// The prices for a CPU rank that reaches these rates in a large matmul and in a large copy.
Hardware cpu_rank(double flops, double bandwidth);

// The host's costs, which are all assumed.
constexpr double kLaunchSeconds = 5e-6;    // with the operator's dispatch and allocations
constexpr double kWakeSeconds = 5e-6;      // from the end of awaited work until the thread runs
constexpr int kMostQueuedLaunches = 1024;  // on a stream; one more blocks the host
// All ranks of a host share the next three, which only the planner uses.
constexpr Link kBetweenHosts = {30e-6, 12.5e9};
constexpr double kHostMemoryBandwidth = 60e9;
constexpr double kDiskBandwidth = 2e9;

}  // namespace zerotrain::pricing
