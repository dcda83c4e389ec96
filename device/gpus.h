// Lists a host's NVIDIA GPUs through NVML. The library is opened at run time, and no GPU gets a
// CUDA context.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace zerotrain {

struct Gpu {
  int index = 0;  // as nvidia-smi shows it
  std::string uuid;
  std::string name;
  std::optional<int64_t> used_bytes;  // empty if NVML does not report it
  int64_t total_bytes = 0;

  // For example, "GPU 3 (NVIDIA H100), 12 MiB of 80 GiB used".
  std::string describe() const;
};

struct GpuSurvey {
  std::vector<Gpu> visible;  // the GPUs that CUDA_VISIBLE_DEVICES allows, in CUDA's order
  std::string driver;
  std::string obstacle;  // why no GPU is visible
};

GpuSurvey survey_gpus();

// A UUID as nvidia-smi prints it: "GPU-01234567-89ab-...".
std::string gpu_uuid_text(std::span<const char, 16> bytes);

}  // namespace zerotrain
