// Stands in for libnvidia-ml.so.1, against NVIDIA's own header, and for the few calls of
// libcuda.so.1 that list devices. STAND_IN_GPUS names a file with a line for each GPU: its UUID,
// and the MiB in use. STAND_IN_CUDA_ORDER has the GPUs that CUDA shows, in its order.
#include <nvml.h>

#include <cstdlib>
#include <fstream>
#include <iterator>
#include <sstream>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name):
// NVIDIA's names
struct nvmlDevice_st {
  std::string uuid;
  unsigned long long used_mib;
};

namespace {

constexpr unsigned long long kReserved = 600ULL << 20;
constexpr unsigned long long kTotal = 80ULL << 30;

std::vector<nvmlDevice_st> gpus;
bool initialised = false;

nvmlReturn_t copy(const std::string& text, char* buffer, unsigned length) {
  if (!initialised) return NVML_ERROR_UNINITIALIZED;
  if (text.size() >= length) return NVML_ERROR_INSUFFICIENT_SIZE;
  buffer[text.copy(buffer, length)] = '\0';
  return NVML_SUCCESS;
}

std::vector<int> cuda_order() {
  const char* order = std::getenv("STAND_IN_CUDA_ORDER");
  std::istringstream numbers(order != nullptr ? order : "");
  return {std::istream_iterator<int>(numbers), {}};
}

}  // namespace

nvmlReturn_t nvmlInit_v2() {
  const char* path = std::getenv("STAND_IN_GPUS");
  std::ifstream file(path != nullptr ? path : "");
  if (!file) return NVML_ERROR_DRIVER_NOT_LOADED;
  gpus.clear();
  for (nvmlDevice_st gpu; file >> gpu.uuid >> gpu.used_mib;) gpus.push_back(gpu);
  initialised = true;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown() {
  initialised = false;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned length) {
  return copy("580.1", version, length);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  *count = gpus.size();
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  if (index >= gpus.size()) return NVML_ERROR_INVALID_ARGUMENT;
  *device = &gpus[index];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  return copy(device->uuid, uuid, length);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t /*device*/, char* name, unsigned length) {
  return copy("Stand-in", name, length);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  const unsigned long long used = kReserved + (device->used_mib << 20);
  *memory = {.total = kTotal, .free = kTotal - used, .used = used};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
  if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  const unsigned long long used = device->used_mib << 20;
  *memory = {.version = nvmlMemory_v2,
             .total = kTotal,
             .reserved = kReserved,
             .free = kTotal - kReserved - used,
             .used = used};
  return NVML_SUCCESS;
}

extern "C" {

int cuInit(unsigned /*flags*/) { return cuda_order().empty() ? 34 /* a stub library */ : 0; }

int cuDeviceGetCount(int* count) {
  *count = static_cast<int>(cuda_order().size());
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = cuda_order().at(ordinal);
  return 0;
}

int cuDeviceGetUuid_v2(char* bytes, int device) {
  std::string digits = gpus.at(device).uuid.substr(4);
  std::erase(digits, '-');
  for (size_t i = 0; i < 16; ++i)
    bytes[i] = static_cast<char>(std::stoi(digits.substr(2 * i, 2), nullptr, 16));
  return 0;
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
