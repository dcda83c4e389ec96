#include "runtime/pricing/prices.h"

#include <algorithm>
#include <cmath>

namespace zerotrain::pricing {
namespace {

// vLLM's fused experts reach 490 TFLOP/s on an H100 (MoE table). Other GPUs are assumed to lose
// the same share.
constexpr double kGroupedSlowdown = 709.0 / 490;

// These are assumed.
constexpr double kUnalignedSlowdown = 4;
constexpr double kTf32Slowdown = 2;
constexpr double kAttentionBackwardSlowdown = 1.18;  // for each FLOP, against forward
constexpr double kMemoryEfficientSlowdown = 2;       // against flash
constexpr double kStridedElementsPerCycle = 2;       // on one multiprocessor
constexpr double kMmaSlowdown = 2;  // of our own use of tensor cores, against cuBLAS
constexpr double kBlockLaunchCycles = 300;

// A multiprocessor of each GPU in the table has these.
constexpr int kRegisters = 65536;
constexpr int kWarpSchedulers = 4;

double round_up(double value, double unit) { return std::ceil(value / unit) * unit; }

// Two limits overlap, but not perfectly: where they are equal, the work takes 26% longer than each.
double overlapped(double a, double b) { return std::cbrt(a * a * a + b * b * b); }

Price kernel_price(double busy_seconds, double flops, double bytes, const Hardware& gpu) {
  return {gpu.kernel_seconds + overlapped(busy_seconds, bytes / gpu.memory.bandwidth), flops,
          bytes};
}

double rate_of(const Matmul& matmul, const MatmulRates& rates) {
  if (matmul.input_bytes == 4) return matmul.tf32 ? rates.sustained / kTf32Slowdown : rates.fp32;
  if (matmul.input_bytes == 1) return rates.fp8;
  if (!matmul.aligned) return rates.sustained / kUnalignedSlowdown;
  return matmul.grouped ? rates.sustained / kGroupedSlowdown : rates.sustained;
}

double slowdown_of(Attention::Kernel kernel, const AttentionRates& rates) {
  if (kernel == Attention::Kernel::kCudnn) return rates.cudnn_slowdown;
  return rates.flash_slowdown *
         (kernel == Attention::Kernel::kMemoryEfficient ? kMemoryEfficientSlowdown : 1);
}

}  // namespace

Price& Price::operator+=(const Price& next) {
  seconds += next.seconds;
  flops += next.flops;
  bytes += next.bytes;
  return *this;
}

Price price_of(const Matmul& matmul, const Hardware& gpu) {
  const double m = matmul.m;
  const double n = matmul.n;
  const double k = matmul.k;
  // The overhead was fitted on tensor cores, and the grouped rate already includes it.
  const bool has_overhead = !matmul.grouped && (matmul.input_bytes < 4 || matmul.tf32);
  const double overhead =
      matmul.input_bytes == 1 ? gpu.matmul.fp8_inner_overhead : gpu.matmul.inner_overhead;
  const double padded_flops =
      2 * round_up(m, matmul.tile) * round_up(n, matmul.tile) * (k + (has_overhead ? overhead : 0));
  const double bytes =
      matmul.input_bytes * (m + n) * k + matmul.output_bytes * m * n * (matmul.accumulates ? 2 : 1);
  return kernel_price(matmul.batch * padded_flops / rate_of(matmul, gpu.matmul),
                      matmul.batch * 2 * m * n * k, matmul.batch * bytes, gpu);
}

Price price_of(const Attention& attention, const Hardware& gpu) {
  const AttentionRates& rates = gpu.attention;
  // Forward has two matmuls for each score, and backward five.
  const double flops_per_element = attention.backward ? 10 : 4;
  const double scores = attention.scores + attention.queries * rates.keys_overhead;
  const double head_size =
      128 * (attention.head_size + rates.head_overhead) / (128 + rates.head_overhead);
  const double slowdown =
      slowdown_of(attention.kernel, rates) * (attention.backward ? kAttentionBackwardSlowdown : 1);
  const double seconds = flops_per_element * scores * head_size / rates.forward * slowdown;
  // The fitted rates include the kernel's memory traffic, which is therefore only a lower bound.
  return {gpu.kernel_seconds + std::max(seconds, attention.bytes / gpu.memory.bandwidth),
          flops_per_element * attention.scores * attention.head_size, attention.bytes};
}

Price price_of(const MemoryBound& kernels, const Hardware& gpu) {
  const double strided_rate =
      kStridedElementsPerCycle * gpu.multiprocessors.count * gpu.multiprocessors.hertz;
  Price price = kernel_price(kernels.strided_elements / strided_rate, 0, kernels.bytes, gpu);
  price.seconds += (kernels.launches - 1) * gpu.kernel_seconds;
  return price;
}

int resident_blocks(const CompiledKernel& kernel, const Hardware& gpu) {
  const Multiprocessors& limits = gpu.multiprocessors;
  // Registers are given out in eights, and the driver keeps 1 KiB of shared memory for each block.
  const double registers = round_up(kernel.registers, 8) * round_up(kernel.threads, 32);
  return std::min({limits.most_blocks, limits.most_threads / kernel.threads,
                   static_cast<int>(kRegisters / registers),
                   static_cast<int>(limits.shared_bytes / (kernel.shared_bytes + 1024))});
}

// Resident blocks hide each other's latency, until they run out of issue slots, L1 look-ups or
// tensor cores.
Price price_of(const CompiledKernel& kernel, const Hardware& gpu) {
  const double blocks_each = std::ceil(1.0 * kernel.blocks / gpu.multiprocessors.count);
  const double waves = std::ceil(blocks_each / resident_blocks(kernel, gpu));
  const double latency_bound = waves * (kernel.cycles + kBlockLaunchCycles);
  const double flops_per_cycle =
      gpu.matmul.sustained / kMmaSlowdown / gpu.multiprocessors.count / gpu.multiprocessors.hertz;
  const double issue_bound =
      blocks_each * std::max({kernel.instructions / kWarpSchedulers, kernel.cache_lines,
                              kernel.tensor_flops / flops_per_cycle});
  return kernel_price(overlapped(latency_bound, issue_bound) / gpu.multiprocessors.hertz,
                      kernel.blocks * kernel.tensor_flops, kernel.bytes, gpu);
}

Price price_of(const HostCopy& copy, const Hardware& gpu) {
  return {.seconds = gpu.to_host.latency + copy.bytes / gpu.to_host.bandwidth,
          .bytes = copy.bytes,
          .gpu_share = 0};
}

Price price_of(const Collective& collective, const Hardware& gpu) {
  const int ranks = collective.ranks;
  if (ranks == 1) return price_of(MemoryBound{.bytes = 2 * collective.bytes}, gpu);
  const Link& ring = gpu.rings[ranks <= 2 ? 0 : ranks <= 4 ? 1 : 2];
  const double sent = collective.bytes * (ranks - 1) / ranks;
  return {.seconds = collective.rounds * (ring.latency + sent / ring.bandwidth),
          .bytes = collective.bytes,
          .gpu_share = kCollectiveGpuShare};
}

}  // namespace zerotrain::pricing
