#include "device/gpus.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <tuple>

#include "core/text.h"

namespace zerotrain {
namespace {

// A C library whose functions return 0 for success. It stays loaded: a driver leaves threads
// behind.
class Library {
 public:
  explicit Library(const char* name) : handle_(::dlopen(name, RTLD_LAZY)) {}

  explicit operator bool() const { return handle_ != nullptr; }

  // Returns the function's status, or -1 if the library has no such function.
  template <class... Arguments>
  int call(const char* name, Arguments... arguments) const {
    void* function = ::dlsym(handle_, name);
    return function == nullptr ? -1
                               : reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  template <class... Arguments>
  std::string text(const char* name, Arguments... arguments) const {
    std::array<char, 96> buffer{};  // NVML's largest size for names and UUIDs
    return call(name, arguments..., buffer.data(), unsigned{buffer.size()}) == 0 ? buffer.data()
                                                                                 : "";
  }

 private:
  void* handle_;
};

// The first version of nvmlDeviceGetMemoryInfo counts what the driver reserves as used, which can
// be more than 500 MiB.
void read_memory(const Library& nvml, void* device, Gpu& gpu) {
  struct {
    unsigned version;
    int64_t total, reserved, free, used;
  } second{};
  second.version = sizeof second | 2U << 24;
  struct {
    int64_t total, free, used;
  } first{};
  if (nvml.call("nvmlDeviceGetMemoryInfo_v2", device, &second) == 0) {
    std::tie(gpu.used_bytes, gpu.total_bytes) = std::pair(second.used, second.total);
  } else if (nvml.call("nvmlDeviceGetMemoryInfo", device, &first) == 0) {
    std::tie(gpu.used_bytes, gpu.total_bytes) = std::pair(first.used, first.total);
  }
}

std::vector<Gpu> all_gpus(const Library& nvml) {
  std::vector<Gpu> gpus;
  unsigned count = 0;
  nvml.call("nvmlDeviceGetCount_v2", &count);
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    if (nvml.call("nvmlDeviceGetHandleByIndex_v2", index, &device) != 0)
      continue;  // not ours to use
    gpus.push_back({static_cast<int>(index), nvml.text("nvmlDeviceGetUUID", device),
                    nvml.text("nvmlDeviceGetName", device)});
    read_memory(nvml, device, gpus.back());
  }
  return gpus;
}

// CUDA numbers the fastest GPU first, and NVML numbers GPUs by their PCI bus, so only CUDA knows
// what the indices in CUDA_VISIBLE_DEVICES mean. Returns nothing if CUDA cannot be asked.
std::optional<std::vector<std::string>> uuids_from_cuda() {
  constexpr int kNoDevice = 100;
  const Library cuda("libcuda.so.1");
  const int status = cuda ? cuda.call("cuInit", 0U) : -1;
  if (status == kNoDevice) return std::vector<std::string>();
  int count = 0;
  if (status != 0 || cuda.call("cuDeviceGetCount", &count) != 0) return std::nullopt;
  std::vector<std::string> uuids;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0;
    std::array<char, 16> bytes{};
    if (cuda.call("cuDeviceGet", &device, ordinal) != 0 ||
        cuda.call("cuDeviceGetUuid_v2", bytes.data(), device) != 0)
      return std::nullopt;
    uuids.push_back(gpu_uuid_text(bytes));
  }
  return uuids;
}

// As in CUDA, an entry may be the start of a UUID, and one that names no GPU ends the list.
std::vector<Gpu> gpus_named(const std::vector<Gpu>& gpus, const std::vector<std::string>& entries) {
  std::vector<Gpu> named;
  for (const std::string& entry : entries) {
    const auto is_named = [&](const Gpu& gpu) {
      return entry.starts_with("GPU-") ? gpu.uuid.starts_with(entry)
                                       : parse_count(entry) == gpu.index;
    };
    if (std::ranges::count_if(gpus, is_named) != 1 || std::ranges::any_of(named, is_named)) break;
    named.push_back(*std::ranges::find_if(gpus, is_named));
  }
  return named;
}

}  // namespace

std::string Gpu::describe() const {
  return formatted("GPU {} ({}), {}", index, name,
                   used_bytes
                       ? formatted("{} MiB of {} used", *used_bytes >> 20, human_bytes(total_bytes))
                       : "use unknown");
}

GpuSurvey survey_gpus() {
  const Library nvml("libnvidia-ml.so.1");
  if (!nvml) return {.obstacle = "there is no NVIDIA driver (libnvidia-ml.so.1 cannot be loaded)"};
  if (const int status = nvml.call("nvmlInit_v2"); status != 0)
    return {.obstacle = formatted(
                "the NVIDIA driver does not answer (NVML error {}); see nvidia-smi", status)};
  GpuSurvey survey{all_gpus(nvml), nvml.text("nvmlSystemGetDriverVersion"),
                   "the NVIDIA driver shows no GPU"};
  nvml.call("nvmlShutdown");

  const char* allowed = std::getenv("CUDA_VISIBLE_DEVICES");
  if (allowed != nullptr)
    survey.obstacle = formatted(
        "CUDA_VISIBLE_DEVICES is \"{}\", which leaves no full GPU (a MIG instance is not one)",
        allowed);
  if (const auto uuids = uuids_from_cuda()) {
    survey.visible = gpus_named(survey.visible, *uuids);
  } else if (allowed != nullptr) {
    survey.visible = gpus_named(survey.visible, split(allowed, ','));
  }
  if (!survey.visible.empty()) survey.obstacle.clear();
  return survey;
}

std::string gpu_uuid_text(std::span<const char, 16> bytes) {
  std::string text = "GPU";
  for (size_t i = 0; i < bytes.size(); ++i)
    text += formatted("{}{:02x}", i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "",
                      bytes[i] & 0xFF);
  return text;
}

}  // namespace zerotrain
