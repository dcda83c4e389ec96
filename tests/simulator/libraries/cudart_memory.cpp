// The CUDA runtime: allocating, copying and filling.
#include <cstring>

#include "tests/simulator/card/memory.h"
#include "tests/simulator/card/uses.h"
#include "tests/simulator/libraries/cudart.h"

namespace simulator {
namespace {

bool is_on_device(const void* address) {
  const Allocation* allocation = allocation_at(address);
  return allocation != nullptr ? allocation->card != kPinned : is_name(address);
}

cudaError_t allocate_into(void** address, int card, size_t bytes) {
  *address = bytes > 0 ? allocate(card, bytes) : nullptr;
  return *address != nullptr || bytes == 0 ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t release_at(void* address, bool pinned) {
  const int card = current_card();
  if (address == nullptr) return cudaSuccess;
  const Allocation* allocation = allocation_at(address);
  if (allocation == nullptr || allocation->begin != reinterpret_cast<uintptr_t>(address) ||
      (allocation->card == kPinned) != pinned)
    return fail(cudaErrorInvalidValue);
  const int owner = pinned ? card : allocation->card;
  wait_for(clock_of_card(owner), owner);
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
  *free = *total - Machine::current().used_bytes(current_card());
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return allocate_into(address, current_card(), bytes);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  current_card();
  return allocate_into(address, kPinned, bytes);
}

cudaError_t cudaFree(void* address) { return release_at(address, /*pinned=*/false); }

cudaError_t cudaFreeHost(void* address) { return release_at(address, /*pinned=*/true); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {.type = cudaMemoryTypeUnregistered};
  const Allocation* allocation = allocation_at(address);
  if (allocation == nullptr) return cudaSuccess;
  attributes->type = allocation->card == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  if (allocation->card != kPinned)
    attributes->device =
        std::ranges::find(visible_cards(), allocation->card) - visible_cards().begin();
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

  constexpr std::array kNames = {"a copy", "an upload", "a download", "a copy"};
  const Work work(stream, kNames.at(direction));
  if (direction == cudaMemcpyDeviceToDevice) work.count(Count::kOtherBytes, 2 * bytes);
  // The driver takes pageable memory through a buffer of its own.
  const std::array regions = {Region{source, is_name(source) ? bytes : 0},
                              Region{target, is_name(target) ? bytes : 0, true}};
  if (work.touch(regions) || !is_name(target))
    std::memmove(bytes_at(target), bytes_at(source), bytes);
  if (!is_name(source) || !is_name(target)) work.count(Count::kPageableCopies);
  return is_name(target) ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  if (dry_run() != nullptr) {
    dry_run()->launch_on(stream);
    return cudaSuccess;
  }
  const Work work(stream, "a memset");
  work.count(Count::kOtherBytes, bytes);
  if (work.touch(std::array{Region{target, bytes, true}}))
    std::memset(bytes_at(target), value, bytes);
  return cudaSuccess;
}
