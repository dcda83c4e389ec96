#include "runtime/monitor/peak_flops.h"

#include <ATen/ops/rand.h>
#include <ATen/ops/zeros.h>

#include <limits>

#include "core/text.h"
#include "kernels/matmul.h"

namespace zerotrain {
namespace {

// NVIDIA's published TFLOP/s for dense 16-bit matmuls that accumulate in fp32, by CUDA's name for
// the GPU.
constexpr auto kPublished = std::to_array<std::pair<std::string_view, double>>({
    {"NVIDIA B200", 2250},
    {"NVIDIA H200", 989},
    {"NVIDIA H100 80GB HBM3", 989},
    {"NVIDIA H200 NVL", 835},
    {"NVIDIA H100 NVL", 835},
    {"NVIDIA H100 PCIe", 756},
    {"NVIDIA L40S", 362},
    {"NVIDIA A100-SXM4-80GB", 312},
    {"NVIDIA A100-SXM4-40GB", 312},
    {"NVIDIA A100 80GB PCIe", 312},
    {"NVIDIA A100-PCIE-40GB", 312},
    {"NVIDIA GeForce RTX 5090", 209.5},
    {"NVIDIA L40", 181},
    {"NVIDIA GeForce RTX 4090", 165.2},
    {"NVIDIA RTX A6000", 154.8},
    {"NVIDIA A40", 149.7},
    {"NVIDIA A10", 125},
    {"NVIDIA L4", 121},
    {"NVIDIA GeForce RTX 3090", 71},
    {"Tesla T4", 65},
});

struct SquareMatmuls {
  int64_t size;
  int repeats;

  double flops() const { return static_cast<double>(2 * size * size * size * repeats); }
};

double best_seconds(SquareMatmuls matmuls, int trials, const Device& device, DType dtype) {
  const Buffer square(
      at::rand({matmuls.size, matmuls.size}, at::dtype(scalar_type(dtype)).device(device.aten())));
  double best = std::numeric_limits<double>::infinity();
  for (int trial = 0; trial < trials; ++trial) {
    const double start = seconds_now();
    device.compute().submit({"peak"}, {.reads = {square}}, [&] {
      for (int i = 0; i < matmuls.repeats; ++i) matmul_of(square.tensor(), square.tensor().t());
    });
    square.wait();
    best = std::min(best, seconds_now() - start);
  }
  return best;
}

}  // namespace

double measure_peak_flops(const Device& device, DType dtype) {
  SquareMatmuls matmuls{.size = 1152, .repeats = 1};
  if (device.kind().gpu) {
    // The size grows gradually, since a slow or simulated GPU would take minutes over the largest.
    matmuls = {.size = 512, .repeats = 20};
    while (matmuls.size < 4096 && best_seconds(matmuls, 2, device, dtype) < 0.03) matmuls.size *= 2;
  }
  return matmuls.flops() / best_seconds(matmuls, 8, device, dtype);
}

double measure_bandwidth(const Device& device) {
  // It is larger than most last-level caches.
  constexpr int64_t kElements = int64_t{1} << 24;
  const Buffer sum(at::zeros({kElements}, device.aten()));
  const Buffer term(at::zeros({kElements}, device.aten()));
  double best = std::numeric_limits<double>::infinity();
  for (int trial = 0; trial < 4; ++trial) {
    const double start = seconds_now();
    device.compute().add(sum, term);
    sum.wait();
    best = std::min(best, seconds_now() - start);
  }
  return 3 * static_cast<double>(sum.bytes()) / best;
}

double peak_flops_of(const Device& device, DType dtype, Log& log) {
  const DeviceKind kind = device.kind();
  for (const auto& [name, teraflops] : kPublished) {
    if (name == kind.name && dtype != DType::kFp32) return 1e12 * teraflops;
  }
  if (kind.gpu) {
    log.note(
        formatted("the published peak of the {} in {} is not known here, so MFU is against a large "
                  "matmul, and reads higher. --peak-tflops gives the peak",
                  kind.name, name_of(dtype)));
  }
  return measure_peak_flops(device, dtype);
}

}  // namespace zerotrain
