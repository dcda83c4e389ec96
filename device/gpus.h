// A host's NVIDIA cards, through NVML. It is opened at run time, and no card gets a context.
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
  std::optional<int64_t> used_bytes;  // nothing if NVML does not say
  int64_t total_bytes = 0;

  // "card 3 (NVIDIA H100), 12 MiB of 80 GiB used".
  std::string describe() const;
};

struct GpuSurvey {
  std::vector<Gpu> visible;  // those that CUDA_VISIBLE_DEVICES allows, in CUDA's order
  std::string driver;
  std::string obstacle;  // why there is none
};

GpuSurvey survey_gpus();

// "GPU-01234567-89ab-...".
std::string gpu_uuid_text(std::span<const char, 16> bytes);

}  // namespace zerotrain
