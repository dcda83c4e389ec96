// NVML: what GPUs there are, and how full.
#include <nvml.h>

#include "tests/simulator/machine.h"

namespace simulator {
namespace {

const std::array<char, kMostGpus> kHandles{};

int gpu_of(nvmlDevice_t device) {
  return static_cast<int>(reinterpret_cast<const char*>(device) - kHandles.data());
}

nvmlReturn_t copy_text(const std::string& text, char* buffer, unsigned length) {
  if (text.size() >= length) return NVML_ERROR_INSUFFICIENT_SIZE;
  buffer[text.copy(buffer, length)] = '\0';
  return NVML_SUCCESS;
}

template <class Memory>
nvmlReturn_t measure(nvmlDevice_t device, Memory* memory) {
  memory->total = Machine::current().specification().memory;
  memory->used = Machine::current().used_bytes(gpu_of(device));
  memory->free = memory->total - memory->used;
  return NVML_SUCCESS;
}

}  // namespace
}  // namespace simulator

using namespace simulator;

nvmlReturn_t nvmlInit_v2() { return NVML_SUCCESS; }

nvmlReturn_t nvmlShutdown() { return NVML_SUCCESS; }

nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned length) {
  return copy_text(kDriverVersion, version, length);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  *count = Machine::current().specification().gpus;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  if (static_cast<int>(index) >= Machine::current().specification().gpus)
    return NVML_ERROR_INVALID_ARGUMENT;
  *device = reinterpret_cast<nvmlDevice_t>(const_cast<char*>(&kHandles.at(index)));
  return NVML_SUCCESS;
}

// "domain:bus:device.function", where a GPU's number is its bus.
nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char* id, nvmlDevice_t* device) {
  const std::string text = id;
  return nvmlDeviceGetHandleByIndex_v2(std::stoi(text.substr(text.find(':') + 1), nullptr, 16),
                                       device);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  return copy_text(Machine::uuid(gpu_of(device)), uuid, length);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t /*device*/, char* name, unsigned length) {
  return copy_text(Machine::current().gpu_name(), name, length);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  return measure(device, memory);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
  if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  memory->reserved = 0;
  return measure(device, memory);
}

// LibTorch lists a GPU's processes when it runs out of memory. As in a container, none is shown.
#undef nvmlDeviceGetComputeRunningProcesses
extern "C" nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t /*device*/,
                                                             unsigned* count,
                                                             nvmlProcessInfo_v1_t* /*processes*/) {
  *count = 0;
  return NVML_SUCCESS;
}

// PyTorch counts the GPUs through the unversioned function.
#undef nvmlInit
extern "C" nvmlReturn_t nvmlInit() { return NVML_SUCCESS; }
