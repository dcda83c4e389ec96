#include "tests/simulator/gpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "tests/simulator/gpu/vector_clock.h"
#include "tests/simulator/machine.h"

// NOLINTBEGIN(performance-no-int-to-ptr)
namespace simulator {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
// No address is given out twice, so a use after release is seen.
constexpr uintptr_t kAddressSpace = uintptr_t{1} << 43;
// LibTorch keeps tensors of up to 1 MiB in segments of this size, and so does its start-up check.
constexpr size_t kMostWithValues = 2 * kMiB;
// The host fills smaller pinned buffers with batches and weights, and reads results from them.
constexpr size_t kMostPinnedWithValues = 1024 * kMiB;
constexpr size_t kMostPoisoned = 64 * kMiB;
constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

std::atomic<uintptr_t> first_address = 0;

struct Allocations {
  Allocations() {
    void* space = ::mmap(nullptr, 2 * kAddressSpace, PROT_NONE, kPrivate, -1, 0);
    if (space == MAP_FAILED) fault("there is no address space for the GPUs; see ulimit -v");
    first_address = next = reinterpret_cast<uintptr_t>(space);
  }

  uintptr_t next;
  std::map<uintptr_t, Allocation> by_end;
};

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// The driver maps pages of 2 MiB, and lets small allocations share one.
int64_t taken_by(size_t bytes) {
  return static_cast<int64_t>(round_up(bytes, bytes > kMiB ? 2 * kMiB : 512));
}

bool map_pinned(void* address, size_t bytes) {
  return ::mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1,
                0) != MAP_FAILED &&
         ::mremap(address, 0, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, bytes_at(address)) !=
             MAP_FAILED;
}

// The host may write such memory, so it repeats the same few pages.
bool map_pinned_without_values(char* address, size_t bytes) {
  constexpr size_t kRepeated = 16 * kMiB;
  bool mapped = map_pinned(address, kRepeated);
  for (size_t at = kRepeated; mapped && at < bytes; at += kRepeated) {
    for (void* target : {static_cast<void*>(address + at), bytes_at(address + at)}) {
      mapped &= ::mremap(address, 0, std::min(kRepeated, bytes - at), MREMAP_MAYMOVE | MREMAP_FIXED,
                         target) != MAP_FAILED;
    }
  }
  return mapped;
}

bool map(const Allocation& allocation) {
  char* address = reinterpret_cast<char*>(allocation.begin);
  const size_t bytes = allocation.end - allocation.begin;
  if (allocation.gpu != kPinned)
    return ::mprotect(bytes_at(address), bytes, PROT_READ | PROT_WRITE) == 0;
  return allocation.dummy ? map_pinned_without_values(address, bytes) : map_pinned(address, bytes);
}

}  // namespace

void* allocate(int gpu, size_t bytes) {
  const Lock lock;
  Machine& machine = Machine::current();
  const size_t most = gpu == kPinned ? ::sysconf(_SC_PHYS_PAGES) * kPageBytes : kAddressSpace;
  if (bytes > most || (gpu != kPinned && !machine.take_bytes(gpu, taken_by(bytes)))) return nullptr;
  auto& all = the<Allocations>();
  const Allocation allocation{
      all.next, all.next + bytes, gpu,
      !machine.specification().values &&
          bytes > (gpu == kPinned ? kMostPinnedWithValues : kMostWithValues)};
  all.next += round_up(bytes + kPageBytes, 2 * kMiB);
  all.by_end[allocation.end] = allocation;

  void* address = reinterpret_cast<void*>(allocation.begin);
  if (all.next > first_address + kAddressSpace || !map(allocation))
    fault("the host cannot map ", bytes, " more bytes of simulated memory");
  if (gpu == kPinned || allocation.dummy) return address;
  ::madvise(bytes_at(address), bytes, MADV_HUGEPAGE);
  // All ones are NaN in every type, so reading what was never written shows.
  if (machine.specification().values)
    std::memset(bytes_at(address), 0xFF, std::min(bytes, kMostPoisoned));
  return address;
}

void release(const Allocation& allocation) {
  const Lock lock;
  const auto [begin, end, gpu, dummy] = allocation;
  if (gpu != kPinned) Machine::current().return_bytes(gpu, taken_by(end - begin));
  for (const uintptr_t start : {begin, begin + kAddressSpace}) {
    void* address = reinterpret_cast<void*>(start);
    if (::mmap(address, end - begin, PROT_NONE, kPrivate | MAP_FIXED, -1, 0) == MAP_FAILED)
      fault("freed memory cannot be unmapped");
  }
  the<Allocations>().by_end.erase(end);
}

bool is_simulated(const void* address) {
  return first_address != 0 && reinterpret_cast<uintptr_t>(address) - first_address < kAddressSpace;
}

const Allocation* allocation_at(const void* address) {
  if (!is_simulated(address)) return nullptr;
  const Lock lock;
  const auto place = reinterpret_cast<uintptr_t>(address);
  const auto& all = the<Allocations>().by_end;
  const auto found = all.upper_bound(place);
  return found != all.end() && found->second.begin <= place ? &found->second : nullptr;
}

void* bytes_at(const void* address) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) +
                                 (is_simulated(address) ? kAddressSpace : 0));
}

}  // namespace simulator
// NOLINTEND(performance-no-int-to-ptr)
