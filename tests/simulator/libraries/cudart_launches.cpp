// The CUDA runtime: what nvcc's code calls to register a kernel and to launch it.
#include <cxxabi.h>

#include <cstring>
#include <tuple>
#include <unordered_map>

#include "tests/simulator/clock/timeline.h"
#include "tests/simulator/libraries/cudart.h"
#include "tests/simulator/own_kernels/own_kernels.h"

namespace simulator {
namespace {

// Each kernel's mangled name, by the address of its stub on the host.
struct KernelNames : std::unordered_map<const void*, const char*> {};

thread_local std::tuple<dim3, dim3, size_t, cudaStream_t> configuration;

const cudaDeviceProp& limits() {
  static const cudaDeviceProp kOfEveryGpu = properties_of(0);
  return kOfEveryGpu;
}

const char* mangled_name_of(const void* kernel) {
  const Lock lock;
  const auto found = the<KernelNames>().find(kernel);
  return found != the<KernelNames>().end() ? found->second : "a kernel that was never registered";
}

// LibTorch has two elementwise kernels for tensors that are strided, broadcast or of mixed types.
bool is_strided_elementwise(const char* mangled) {
  return std::strstr(mangled, "18elementwise_kernel") != nullptr ||
         std::strstr(mangled, "unrolled_elementwise_kernel") != nullptr;
}

std::string demangle(const char* mangled) {
  char* demangled = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  std::string name = demangled != nullptr ? demangled : mangled;
  std::free(demangled);
  return name;
}

}  // namespace

bool is_valid_launch(dim3 grid, dim3 block, size_t shared_bytes) {
  const auto within = [](dim3 size, const int* most) {
    return size.x - 1 < unsigned(most[0]) && size.y - 1 < unsigned(most[1]) &&
           size.z - 1 < unsigned(most[2]);
  };
  return within(grid, limits().maxGridSize) && within(block, limits().maxThreadsDim) &&
         block.x * block.y * block.z <= unsigned(limits().maxThreadsPerBlock) &&
         shared_bytes <= limits().sharedMemPerBlockOptin;
}

}  // namespace simulator

using namespace simulator;

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  if (!is_valid_launch(grid, block, shared_bytes)) return fail(cudaErrorInvalidConfiguration);
  if (stream_of(stream).gpu != current_gpu()) return fail(cudaErrorInvalidResourceHandle);
  if (dry_run() != nullptr) {
    launch_foreign(stream, dry_run()->name);
    if (timed_hardware() != nullptr && is_strided_elementwise(mangled_name_of(kernel)))
      dry_run()->is_strided = true;
    return cudaSuccess;
  }
  const KernelLaunch launch{mangled_name_of(kernel), grid.x, block.x, shared_bytes, arguments};
  if (const std::string name = demangle(launch.mangled_name);
      !launch_own_kernel(name, launch, stream))
    fault("the kernel ", name, " is not simulated");
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* kernel,
                                void** arguments) {
  return cudaLaunchKernel(kernel, launch->gridDim, launch->blockDim, arguments,
                          launch->dynamicSmemBytes, launch->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {.maxThreadsPerBlock = limits().maxThreadsPerBlock};
  // LibTorch has no code for 8.9, which runs that for 8.6.
  const int capability = 10 * limits().major + limits().minor;
  attributes->ptxVersion = attributes->binaryVersion = capability == 89 ? 86 : capability;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* /*kernel*/, cudaFuncAttribute attribute, int value) {
  const bool too_much = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize &&
                        static_cast<size_t>(value) > limits().sharedMemPerBlockOptin;
  return too_much ? fail(cudaErrorInvalidValue) : cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*,
                                                                   int threads, size_t, unsigned) {
  *blocks =
      std::min(limits().maxThreadsPerMultiProcessor / threads, limits().maxBlocksPerMultiProcessor);
  return cudaSuccess;
}

extern "C" {

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle = nullptr;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}
void __cudaUnregisterFatBinary(void** /*handle*/) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void** /*handle*/, const char* stub, char*, const char* name) {
  const Lock lock;
  the<KernelNames>()[stub] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  std::tie(*grid, *block, *shared_bytes, *stream) = configuration;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
}
