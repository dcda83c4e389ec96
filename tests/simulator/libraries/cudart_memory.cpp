// The CUDA runtime: allocating, copying and filling.
#include <cstring>

#include "tests/simulator/clock/timeline.h"
#include "tests/simulator/gpu/memory.h"
#include "tests/simulator/gpu/uses.h"
#include "tests/simulator/libraries/cudart.h"

namespace simulator {
namespace {

bool is_on_device(const void* address) {
  const Allocation* allocation = allocation_at(address);
  return allocation != nullptr ? allocation->gpu != kPinned : is_simulated(address);
}

cudaError_t allocate_into(void** address, int gpu, size_t bytes) {
  *address = bytes > 0 ? allocate(gpu, bytes) : nullptr;
  return *address != nullptr || bytes == 0 ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t release_at(void* address, bool pinned) {
  const int gpu = current_gpu();
  if (address == nullptr) return cudaSuccess;
  const Allocation* allocation = allocation_at(address);
  if (allocation == nullptr || allocation->begin != reinterpret_cast<uintptr_t>(address) ||
      (allocation->gpu == kPinned) != pinned)
    return fail(cudaErrorInvalidValue);
  const int owner = pinned ? gpu : allocation->gpu;
  wait_for(clock_of_gpu(owner), owner);
  const Lock lock;
  forget_uses({allocation->begin, allocation->end});
  release(*allocation);
  return cudaSuccess;
}

}  // namespace
}  // namespace simulator

using namespace simulator;

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = Machine::current().specification().memory;
  *free = *total - Machine::current().used_bytes(current_gpu());
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return allocate_into(address, current_gpu(), bytes);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  current_gpu();
  return allocate_into(address, kPinned, bytes);
}

cudaError_t cudaFree(void* address) { return release_at(address, /*pinned=*/false); }

cudaError_t cudaFreeHost(void* address) { return release_at(address, /*pinned=*/true); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {.type = cudaMemoryTypeUnregistered};
  const Allocation* allocation = allocation_at(address);
  if (allocation == nullptr) return cudaSuccess;
  attributes->type = allocation->gpu == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  if (allocation->gpu != kPinned)
    attributes->device =
        std::ranges::find(visible_gpus(), allocation->gpu) - visible_gpus().begin();
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const auto direction =
      is_on_device(source)
          ? (is_on_device(target) ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost)
          : (is_on_device(target) ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost);
  if (kind != cudaMemcpyDefault && kind != direction) return fail(cudaErrorInvalidValue);
  if (direction == cudaMemcpyDeviceToDevice && dry_run() != nullptr) {
    dry_run()->launch_on(stream);
    return cudaSuccess;
  }

  constexpr std::array kNames = {"memcpy HtoH", "memcpy HtoD", "memcpy DtoH", "memcpy DtoD"};
  Work work(stream, kNames.at(direction));
  if (direction == cudaMemcpyDeviceToDevice) {
    work.count(Count::kOtherBytes, 2 * bytes);
    charge_for(work, pricing::MemoryBound{2.0 * bytes});
  } else {
    charge_for(work, pricing::HostCopy{1.0 * bytes});
  }
  // The driver takes pageable memory through a buffer of its own.
  const std::array regions = {Region{source, is_simulated(source) ? bytes : 0},
                              Region{target, is_simulated(target) ? bytes : 0, true}};
  if (work.touch(regions) || !is_simulated(target))
    std::memmove(bytes_at(target), bytes_at(source), bytes);
  if (!is_simulated(source) || !is_simulated(target)) work.count(Count::kPageableCopies);
  return is_simulated(target) ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  if (dry_run() != nullptr) {
    dry_run()->launch_on(stream);
    return cudaSuccess;
  }
  Work work(stream, "memset");
  work.count(Count::kOtherBytes, bytes);
  charge_for(work, pricing::MemoryBound{1.0 * bytes});
  if (work.touch(std::array{Region{target, bytes, true}}))
    std::memset(bytes_at(target), value, bytes);
  return cudaSuccess;
}
