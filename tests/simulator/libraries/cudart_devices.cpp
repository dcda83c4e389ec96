// The CUDA runtime: errors, and choosing and describing a device.
#include <dlfcn.h>

#include <map>
#include <utility>

#include "tests/simulator/libraries/cudart.h"

namespace simulator {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

bool exists(int device) { return device >= 0 && device < std::ssize(visible_gpus()); }

// LibTorch asks about a device before it launches anything.
void wrap_libtorch_operators() {
  static std::atomic<bool> wrapped = false;
  if (wrapped || ::dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr) return;
  if (::dlopen("libsimulated_operators.so", RTLD_NOW) == nullptr)
    fault("this is not the LibTorch that the simulator was built with: ", ::dlerror());
  wrapped = true;
}

}  // namespace

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaDeviceProp properties_of(int gpu) {
  struct Generation {
    int multiprocessors, threads, blocks;
    size_t shared_kib;
  };
  // A T4, an A100, an RTX 3090, an RTX 4090, an H100, a B200 and an RTX 5090.
  const std::map<int, Generation> generations = {
      {75, {40, 1024, 16, 64}},  {80, {108, 2048, 32, 163}}, {86, {82, 1536, 16, 99}},
      {89, {128, 1536, 24, 99}}, {90, {132, 2048, 32, 227}}, {100, {148, 2048, 32, 227}},
      {120, {170, 1536, 24, 99}}};
  const Machine& machine = Machine::current();
  const int capability = machine.specification().capability;
  const Generation& generation = generations.at(capability);
  cudaDeviceProp properties{};
  machine.gpu_name().copy(properties.name, sizeof properties.name - 1);
  std::ranges::copy(Machine::uuid_bytes(gpu), properties.uuid.bytes);
  properties.pciBusID = gpu;
  properties.major = capability / 10;
  properties.minor = capability % 10;
  properties.totalGlobalMem = machine.specification().memory;
  properties.l2CacheSize = 40 << 20;
  properties.warpSize = 32;
  properties.multiProcessorCount = generation.multiprocessors;
  properties.maxThreadsPerMultiProcessor = generation.threads;
  properties.maxBlocksPerMultiProcessor = generation.blocks;
  properties.sharedMemPerBlock = 48 << 10;
  properties.sharedMemPerBlockOptin = generation.shared_kib << 10;
  properties.sharedMemPerMultiprocessor = (generation.shared_kib + (capability > 75 ? 1 : 0)) << 10;
  properties.regsPerBlock = properties.regsPerMultiprocessor = 65536;
  properties.maxThreadsPerBlock = 1024;
  std::ranges::copy(std::array{1024, 1024, 64}, properties.maxThreadsDim);
  std::ranges::copy(std::array{INT32_MAX, 65535, 65535}, properties.maxGridSize);
  return properties;
}

}  // namespace simulator

using namespace simulator;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(visible_gpus().size());
  return *count > 0 ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  wrap_libtorch_operators();
  *device = current_device();
  return exists(*device) ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  current_device() = device;
  current_gpu();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  wrap_libtorch_operators();
  *properties = properties_of(visible_gpus()[device]);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  const cudaDeviceProp gpu = properties_of(visible_gpus()[device]);
  const std::map<cudaDeviceAttr, size_t> attributes = {
      {cudaDevAttrComputeCapabilityMajor, gpu.major},
      {cudaDevAttrComputeCapabilityMinor, gpu.minor},
      {cudaDevAttrMaxGridDimX, gpu.maxGridSize[0]},
      {cudaDevAttrMaxSharedMemoryPerBlock, gpu.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, gpu.sharedMemPerMultiprocessor},
      {cudaDevAttrMaxThreadsPerBlock, gpu.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, gpu.maxThreadsPerMultiProcessor},
      {cudaDevAttrMultiProcessorCount, gpu.multiProcessorCount},
      {cudaDevAttrWarpSize, gpu.warpSize}};
  if (!attributes.contains(attribute)) fault("device attribute ", attribute, " is not simulated");
  *value = static_cast<int>(attributes.at(attribute));
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = ::dlsym(RTLD_DEFAULT, name);
  if (result != nullptr)
    *result =
        *function != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
