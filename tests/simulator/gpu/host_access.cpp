#include "tests/simulator/gpu/host_access.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <csignal>

#include "tests/simulator/gpu/host_threads.h"
#include "tests/simulator/gpu/memory.h"
#include "tests/simulator/machine.h"

namespace simulator {
namespace {

struct sigaction earlier_action;

void protect(Addresses addresses, int protection) {
  const uintptr_t begin = addresses.first / kPageBytes * kPageBytes;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  ::mprotect(reinterpret_cast<void*>(begin), addresses.second - begin, protection);
}

const Allocation& check_access(const void* start, size_t bytes, bool writes, const char* name) {
  const Allocation* allocation = allocation_at(start);
  if (allocation == nullptr) fault("a host access to memory that is not allocated, at ", start);
  if (allocation->gpu != kPinned)
    fault("a host access to device memory: ", name, writes ? " writes " : " reads ", start,
          ", on GPU ", allocation->gpu);
  HostThread& thread = host_thread();
  const auto begin = reinterpret_cast<uintptr_t>(start);
  add_use({begin, begin + bytes}, writes, {thread.clock.tick(thread.now), name}, thread.clock);
  return *allocation;
}

// One valid access unprotects the whole range that has the same history, or every page would cost a
// signal.
void on_fault(int /*signal*/, siginfo_t* information, void* context) {
  if (!is_simulated(information->si_addr)) {
    ::sigaction(SIGSEGV, &earlier_action, nullptr);  // which gets it when it recurs
    return;
  }
  const bool writes = (static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_ERR] & 2) != 0;
  const Lock lock;
  const auto [begin, end] = used_alike(reinterpret_cast<uintptr_t>(information->si_addr));
  const Allocation& pinned = check_access(information->si_addr, 1, writes, "the program");
  protect({std::max(begin, pinned.begin), std::min(end, pinned.end)},
          writes ? PROT_READ | PROT_WRITE : PROT_READ);
}

// A system call would fail on a guarded page, and raise no signal.
void* for_system_call(const void* start, size_t bytes, bool writes, const char* name) {
  if (bytes > 0 && is_simulated(start)) {
    const Lock lock;
    check_access(start, bytes, writes, name);
  }
  return bytes_at(start);
}

}  // namespace

void catch_host_accesses() {
  struct sigaction action{};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO;
  ::sigaction(SIGSEGV, &action, &earlier_action);
}

void guard_from_host(Addresses pinned) { protect(pinned, PROT_NONE); }

}  // namespace simulator

using simulator::for_system_call;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ssize_t read(int file, void* data, size_t bytes) {
  return CALL_REPLACED(read, file, for_system_call(data, bytes, true, "read"), bytes);
}

ssize_t pread(int file, void* data, size_t bytes, off_t offset) {
  return CALL_REPLACED(pread, file, for_system_call(data, bytes, true, "pread"), bytes, offset);
}

ssize_t write(int file, const void* data, size_t bytes) {
  return CALL_REPLACED(write, file, for_system_call(data, bytes, false, "write"), bytes);
}

ssize_t pwrite(int file, const void* data, size_t bytes, off_t offset) {
  return CALL_REPLACED(pwrite, file, for_system_call(data, bytes, false, "pwrite"), bytes, offset);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
