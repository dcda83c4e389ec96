#include <ATen/Parallel.h>

#include "device/device.h"
#include "device/host_memory.h"
#include "device/host_streams.h"

namespace zerotrain {
namespace {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(std::optional<uint64_t> stress_seed) : stressed_(stress_seed.has_value()) {
    for (int index = 0; index < kLaneCount; ++index) {
      const auto lane = static_cast<Lane>(index);
      std::optional<KeyedRandom> pauses;
      if (stress_seed) pauses = KeyedRandom(*stress_seed).with(name_of(lane));
      const int threads = lane == Lane::kHost ? at::get_num_threads() : 1;
      set_stream(lane, lane == Lane::kCompute ? make_inline_stream(lane, pauses)
                                              : make_worker_stream(lane, {threads, pauses}));
    }
  }

  at::Device aten() const override { return at::kCPU; }
  DeviceKind kind() const override {
    return {.name = "CPU", .has_bf16 = cpu_computes_in(DType::kBf16)};
  }
  bool poisons() const override { return stressed_; }

  std::shared_ptr<void> allocate(int64_t bytes) override { return map_pages(bytes); }
  std::shared_ptr<void> allocate_pinned(int64_t bytes) override { return map_pages(bytes); }
  int64_t free_bytes() const override { return available_host_memory(); }
  int64_t peak_bytes() const override { return peak_resident_memory(); }

 private:
  bool stressed_;
};

}  // namespace

std::unique_ptr<Device> make_cpu_device(std::optional<uint64_t> stress_seed) {
  return std::make_unique<CpuDevice>(stress_seed);
}

bool cpu_computes_in(DType dtype) {
#ifdef __x86_64__
  if (dtype == DType::kBf16) return __builtin_cpu_supports("avx512bf16");
#endif
  return size_of(dtype) > 2;
}

}  // namespace zerotrain
