#include "runtime/planner/price_list.h"

namespace zerotrain {
namespace {

// Our own kernels reach about this share of the memory's bandwidth.
constexpr double kKernelEfficiency = 0.85;

double real(int64_t count) { return static_cast<double>(count); }

}  // namespace

PriceList::Kernels& PriceList::Kernels::operator+=(const Kernels& more) {
  seconds += more.seconds;
  launches += more.launches;
  return *this;
}

double PriceList::Kernels::elapsed() const {
  return std::max(seconds, launches * pricing::kLaunchSeconds);
}

PriceList::PriceList(const pricing::Hardware& hardware, const Workload& workload,
                     const MemorySettings& settings)
    : hardware_(hardware),
      workload_(workload),
      settings_(settings),
      position_(MeshPosition::of(0, settings.ranks(), settings.grid)),
      element_bytes_(static_cast<int>(size_of(settings.zero.dtype))) {}

// `shape` is that of one expert's matmul, if the projection has experts.
PriceList::Kernels PriceList::of_matmul(const Operations::Matmul& projection,
                                        pricing::Matmul shape) const {
  const bool gpu = workload_.device.gpu;
  shape.input_bytes = projection.fp8 && hardware_.matmul.fp8 > 0 ? 1 : element_bytes_;
  shape.output_bytes = element_bytes_;
  shape.grouped = projection.experts > 0 && element_bytes_ == 2 && hardware_.capability >= 80;
  const bool is_ours = hardware_.capability != 90 && hardware_.capability != 100;
  shape.tile = !gpu ? 8 : shape.grouped && is_ours ? 128 : shape.tile;
  const int64_t one_by_one = shape.grouped ? 1 : std::max<int64_t>(projection.experts, 1);
  if (shape.grouped) shape.batch = projection.experts;
  const double launches = real(projection.repeats * one_by_one);
  return {launches * price_of(shape, hardware_).seconds, launches};
}

PriceList::Kernels PriceList::of_forward(const Operations::Matmul& projection) const {
  const int64_t rows = ceil_div(projection.rows, std::max<int64_t>(projection.experts, 1));
  Kernels kernels = of_matmul(projection, {rows, projection.outputs, projection.inputs});
  // The weight is quantised and transposed, and so is an input that no kernel has quantised.
  if (projection.fp8)
    kernels += of_elementwise((5 * projection.outputs + 2 * rows) * projection.inputs, 3);
  return kernels;
}

PriceList::Kernels PriceList::of_backward(const Operations::Matmul& projection) const {
  const auto& [all_rows, inputs, outputs, trains, fp8, unread, experts, repeats] = projection;
  const int64_t rows = ceil_div(all_rows, std::max<int64_t>(experts, 1));
  Kernels kernels = of_matmul(projection, {rows, inputs, outputs});
  if (fp8) kernels += of_elementwise(rows * (3 * outputs + (trains ? 2 * inputs : 0)), 3);
  if (!trains) return kernels;
  kernels +=
      of_matmul(projection, {.m = outputs, .n = inputs, .k = rows, .accumulates = repeats > 1});
  // LibTorch's grouped matmul leaves the gradient in a temporary tensor.
  if (experts > 0 && (hardware_.capability == 90 || hardware_.capability == 100))
    kernels += of_elementwise(2 * experts * inputs * outputs * element_bytes_, 1);
  return kernels;
}

PriceList::Kernels PriceList::of_attention(const Operations::Attention& attention, int64_t tokens,
                                           bool backward) const {
  using Kernel = pricing::Attention::Kernel;
  const pricing::AttentionRates& rates = hardware_.attention;
  const double length = real(workload_.typical.sequence);
  const double window = std::min(real(attention.window), length);
  Kernel kernel = Kernel::kFlash;
  if (rates.cudnn_slowdown < rates.flash_slowdown && attention.head_size <= 128 && window == length)
    kernel = Kernel::kCudnn;
  if (workload_.device.gpu && (hardware_.capability < 80 || element_bytes_ == 4))
    kernel = Kernel::kMemoryEfficient;
  const double queries = real(tokens * attention.heads);
  const pricing::Attention work{kernel, backward, queries,
                                queries * (window - window * window / (2 * length)),
                                attention.head_size};
  return {price_of(work, hardware_).seconds, backward ? 3.0 : 1.0};
}

PriceList::Kernels PriceList::of_elementwise(int64_t bytes, int64_t launches) const {
  if (bytes == 0) return {};
  return {
      price_of(pricing::MemoryBound{real(bytes) / kKernelEfficiency, launches}, hardware_).seconds,
      real(launches)};
}

double PriceList::of_kernel(int64_t bytes) const { return of_elementwise(bytes, 1).seconds; }

// `senders` ranks of a host send `bytes` each to other hosts, if the group spans several.
double PriceList::between_hosts(MeshView ranks, int64_t bytes, int senders) const {
  if (ranks.size * ranks.stride <= workload_.local_ranks) return 0;
  const auto& [latency, bandwidth] = pricing::kBetweenHosts;
  return latency + senders * real(bytes - bytes / ranks.size) / bandwidth;
}

double PriceList::of_ring(MeshView ranks, int64_t bytes, int laps) const {
  if (ranks.size == 1 || bytes == 0) return 0;
  const int on_a_host = std::clamp(workload_.local_ranks / ranks.stride, 2, ranks.size);
  const double share = real(ranks.size - 1) / ranks.size / (real(on_a_host - 1) / on_a_host);
  return std::max(
      price_of(pricing::Collective{share * real(bytes), on_a_host, laps}, hardware_).seconds,
      laps * between_hosts(ranks, bytes, std::min(ranks.stride, workload_.local_ranks)));
}

double PriceList::of_all_to_all(MeshView ranks, int64_t bytes) const {
  return std::max(of_ring(ranks, bytes),
                  bytes > 0 ? between_hosts(ranks, bytes, workload_.local_ranks) : 0);
}

double PriceList::of_host_work(int64_t bytes, Memory memory) const {
  if (memory == Memory::kDisk) return workload_.local_ranks * real(bytes) / pricing::kDiskBandwidth;
  return workload_.device.gpu ? workload_.local_ranks * real(bytes) / pricing::kHostMemoryBandwidth
                              : of_kernel(bytes);
}

double PriceList::of_copy(int64_t bytes, Memory memory) const {
  if (bytes == 0) return 0;
  return std::max(price_of(pricing::HostCopy{real(bytes)}, hardware_).seconds,
                  memory == Memory::kDisk ? of_host_work(bytes, memory) : 0);
}

double PriceList::of_collectives(const Cost& cost, int64_t Cost::Collectives::* bytes) const {
  return of_ring(position_.tensor, cost.all_reduces.*bytes, 2) +
         of_all_to_all(position_.sequence, cost.head_exchanges.*bytes) +
         of_all_to_all(position_.experts, cost.expert_exchanges.*bytes);
}

BlockSeconds PriceList::of_block(const Cost& cost, int64_t tokens) const {
  using Collectives = Cost::Collectives;
  const auto& [matmuls, attentions, elementwise] = cost.operations;
  const Kernels cheap = of_elementwise(elementwise.forward_bytes, elementwise.launches);
  Kernels again = cheap;  // the part of forward that recomputation repeats
  Kernels unread;
  Kernels backward = of_elementwise(elementwise.backward_bytes, 2 * elementwise.launches);
  for (const Operations::Matmul& projection : matmuls) {
    (projection.unread ? unread : again) += of_forward(projection);
    backward += of_backward(projection);
  }
  for (const Operations::Attention& attention : attentions) {
    again += of_attention(attention, tokens, /*backward=*/false);
    backward += of_attention(attention, tokens, /*backward=*/true);
  }
  unread.seconds += of_collectives(cost, &Collectives::unread_bytes);
  again.seconds += of_collectives(cost, &Collectives::forward_bytes) -
                   of_collectives(cost, &Collectives::unread_bytes);
  backward.seconds += of_collectives(cost, &Collectives::backward_bytes);
  if (cost.is_recomputed && settings_.recompute >= Recompute::kBlock) backward += again;
  if (cost.is_recomputed && settings_.recompute == Recompute::kElementwise) backward += cheap;
  return {(again += unread).elapsed(), backward.elapsed()};
}

}  // namespace zerotrain
