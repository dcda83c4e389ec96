// A price changes only for a new measurement. docs/development/gpu-clock.md gives the sources in
// full, under the names that the comments here use.
#include "runtime/pricing/hardware.h"

#include <cctype>
#include <string>

namespace zerotrain::pricing {
namespace {

constexpr double kGiB = 1 << 30;

constexpr Hardware kH100 = {
    .name = "h100",
    .capability = 90,
    .peak_flops = 989e12,      // NVIDIA
    .kernel_seconds = 3.2e-6,  // matmul fit
    // NVIDIA. The clock under load is assumed.
    .multiprocessors = {132, 1.755e9, 2048, 32, 228 << 10},
    // The bandwidth is the matmul fit's. The latencies are a GH200's in the latency table.
    .memory = {80 * kGiB, 2770e9, 40, 281, 690},
    // Matmul fit and FP8 fit. The fp32 rate is assumed.
    .matmul = {709e12, 50e12, 86, 1128e12, 16},
    // Attention fit. The slowdowns are the attention comparison's.
    .attention = {667e12, 502, 44, 1.7, 1},
    .to_host = {4e-6, 50e9},                                      // assumed
    .rings = {{{13e-6, 251e9}, {15e-6, 306e9}, {17e-6, 342e9}}},  // NCCL fit
};

constexpr Hardware kA100 = {
    .name = "a100",
    .capability = 80,
    .peak_flops = 312e12,                                   // NVIDIA
    .kernel_seconds = 5.4e-6,                               // matmul fit
    .multiprocessors = {108, 1.41e9, 2048, 32, 164 << 10},  // NVIDIA
    // The bandwidth is aiconfigurator's 80% of the peak. The latencies are assumed.
    .memory = {80 * kGiB, 1631e9, 40, 250, 570},
    // Matmul fit. The fp32 rate is the PyTorch table's.
    .matmul = {251e12, 19.2e12, 118},
    // Attention fit, with the L40S's head overhead. The slowdowns are the attention comparison's.
    .attention = {181e12, 212, 9, 1, 1.22},
    .to_host = {4e-6, 24e9},                                      // assumed
    .rings = {{{25e-6, 165e9}, {33e-6, 196e9}, {26e-6, 191e9}}},  // NCCL fit
};

constexpr Hardware kL40s = {
    .name = "l40s",
    .capability = 89,
    .peak_flops = 362e12,                                   // NVIDIA
    .kernel_seconds = 2.1e-6,                               // matmul fit
    .multiprocessors = {142, 2.52e9, 1536, 24, 100 << 10},  // NVIDIA
    // The bandwidth is the matmul fit's. The latencies are assumed to be the RTX 4090's.
    .memory = {45 * kGiB, 684e9, 40, 296, 636},
    // Matmul fit and FP8 fit. The fp32 rate is assumed.
    .matmul = {188e12, 45e12, 0, 301e12},
    // Attention fit. The slowdowns are the attention comparison's.
    .attention = {189e12, 206, 9, 1, 1},
    .to_host = {4e-6, 24e9},  // assumed
    // NCCL fit, of a host with PCIe alone. The latency on 2 GPUs is assumed for more of them too.
    .rings = {{{13e-6, 19.5e9}, {13e-6, 4.9e9}, {13e-6, 1.5e9}}},
};

// What has no source of its own here is assumed to be as on the L40S, which has the same chip.
constexpr Hardware kRtx4090 = {
    .name = "rtx4090",
    .capability = 89,
    .peak_flops = 165.2e12,  // NVIDIA
    .kernel_seconds = kL40s.kernel_seconds,
    .multiprocessors = {128, 2.52e9, 1536, 24, 100 << 10},  // NVIDIA
    .memory = {24 * kGiB, 920e9, 40, 296, 636},             // bandwidth table, latency table
    // PyTorch table. FP8 is assumed to gain as much as on the L40S.
    .matmul = {161e12, 54.7e12, 0, 258e12},
    .attention = {161e12, 206, 9, 1, 1},  // assumed to reach the matmuls' rate, as the L40S's does
    .to_host = kL40s.to_host,
    .rings = kL40s.rings,
};

// What NVIDIA publishes of a GPU.
struct Specification {
  std::string_view name;
  int capability;
  double peak_flops;
  int multiprocessors;
  double gibibytes;
  double peak_bandwidth;
};

// A GPU without measurements is assumed to reach the same share of its peak as a similar one, and
// to have its links. As on the A100, kernels are assumed to reach 80% of the peak bandwidth.
constexpr Hardware like(Hardware gpu, const Specification& own) {
  const double ratio = own.peak_flops / gpu.peak_flops;
  for (double* rate : {&gpu.peak_flops, &gpu.matmul.sustained, &gpu.matmul.fp32, &gpu.matmul.fp8,
                       &gpu.attention.forward})
    *rate *= ratio;
  if (own.capability < 89) gpu.matmul.fp8 = 0;
  gpu.name = own.name;
  gpu.capability = own.capability;
  gpu.multiprocessors.count = own.multiprocessors;
  gpu.memory.bytes = own.gibibytes * kGiB;
  gpu.memory.bandwidth = 0.8 * own.peak_bandwidth;
  return gpu;
}

constexpr std::array kAll = {
    like(kH100, {"b200", 100, 2250e12, 148, 178, 8000e9}),
    like(kH100, {"h200", 90, 989e12, 132, 140, 4800e9}),
    kH100,
    kA100,
    kL40s,
    like(kL40s, {"a6000", 86, 154.8e12, 84, 47, 768e9}),
    like(kL40s, {"a10", 86, 125e12, 72, 22, 600e9}),
    like(kL40s, {"l4", 89, 121e12, 58, 22, 300e9}),
    like(kL40s, {"t4", 75, 65e12, 40, 15, 320e9}),
    like(kRtx4090, {"rtx5090", 120, 209.5e12, 170, 31, 1792e9}),
    kRtx4090,
    like(kRtx4090, {"rtx3090", 86, 71e12, 82, 24, 936e9}),
};

}  // namespace

std::span<const Hardware> all_hardware() { return kAll; }

const Hardware* hardware_in(std::string_view device_name) {
  std::string squeezed;
  for (const unsigned char letter : device_name) {
    if (letter != ' ') squeezed += static_cast<char>(std::tolower(letter));
  }
  for (const Hardware& gpu : kAll) {
    const size_t at = squeezed.find(gpu.name);
    if (at == std::string::npos) continue;
    // An L40 is no L4, but an "A100 80GB" is an A100.
    const std::string_view rest = std::string_view(squeezed).substr(at + gpu.name.size());
    if (!rest.starts_with('0')) return &gpu;
  }
  return nullptr;
}

// The overheads are fitted to steps of Llama and Qwen3 models on AMD's Zen 5.
Hardware cpu_rank(double flops, double bandwidth) {
  const Link through_memory{20e-6, bandwidth / 4};
  return {.name = "cpu",
          .peak_flops = flops,
          .kernel_seconds = 10e-6,
          .multiprocessors = {.count = 1, .hertz = 1},
          .memory = {.bandwidth = bandwidth},
          .matmul = {flops, flops, 32},
          .attention = {flops / 2, 64, 9, 1, 1},
          .to_host = {0, bandwidth / 2},
          .rings = {through_memory, through_memory, through_memory}};
}

}  // namespace zerotrain::pricing
