#include "tests/simulator/gpu/work.h"

#include <driver_types.h>

#include <cstring>
#include <deque>
#include <thread>

#include "tests/simulator/gpu/host_access.h"
#include "tests/simulator/gpu/host_threads.h"
#include "tests/simulator/gpu/memory.h"

namespace simulator {
namespace {

struct Contexts {
  Contexts() {
    watch_host_threads();
    catch_host_accesses();
  }

  std::deque<Stream> streams;
  std::vector<std::pair<Timestamp, const std::atomic<bool>*>> stalls;
};

std::array<std::atomic<Stream*>, kMostGpus> default_streams;

}  // namespace

int& current_device() {
  thread_local int device = 0;
  return device;
}

int current_gpu() {
  if (visible_gpus().empty()) fault("a GPU is used, though CUDA_VISIBLE_DEVICES leaves none");
  const int gpu = visible_gpus()[current_device()];
  const Lock lock;
  if (!has_context(gpu)) {
    default_streams[gpu] = &the<Contexts>().streams.emplace_back(Stream{gpu});
    // A command may use the GPU in several processes, one after the other.
    host_thread().clock.advance_to(Machine::current().estimate(gpu).seconds());
  }
  return gpu;
}

bool has_context(int gpu) { return default_streams[gpu] != nullptr; }

Stream* new_stream() {
  const Lock lock;
  return &the<Contexts>().streams.emplace_back(Stream{current_gpu()});
}

Stream& stream_of(Stream* handle) {
  // NOLINTBEGIN(performance-no-int-to-ptr)
  if (handle == cudaStreamPerThread) fault("cudaStreamPerThread is not simulated");
  return handle == nullptr || handle == cudaStreamLegacy ? *default_streams[current_gpu()]
                                                         : *handle;
  // NOLINTEND(performance-no-int-to-ptr)
}

Work::Work(Stream* handle, const char* name) : name_(name) {
  const Lock lock;
  Stream& stream = stream_of(handle);
  stream.clock.learn(host_thread().clock);
  ++host_thread().launches;
  stream_ = &stream;
  gpu_ = stream.gpu;
  timestamp_ = stream.clock.tick(stream.now);
  clock_ = stream.clock;
}

bool Work::touch(std::span<const Region> regions) const {
  const Lock lock;
  bool computes = true;
  for (const auto& [start, bytes, written, steers] : regions) {
    if (bytes == 0) continue;
    const Allocation* allocation = allocation_at(start);
    const auto begin = reinterpret_cast<uintptr_t>(start);
    if (!is_simulated(start))
      fault(name_, " on GPU ", gpu_, " is given the host's memory, ", start);
    if (allocation == nullptr || begin + bytes > allocation->end)
      fault(name_, " reaches outside any allocation: ", bytes, " bytes at ", start);
    if (allocation->gpu != gpu_ && allocation->gpu != kPinned)
      fault("another GPU's memory: ", name_, " on GPU ", gpu_, " touches GPU ", allocation->gpu);
    add_use({begin, begin + bytes}, written, {timestamp_, name_, gpu_}, clock_);
    if (allocation->gpu == kPinned) guard_from_host({begin, begin + bytes});
    computes = computes && !allocation->dummy;
  }
  for (const auto& [start, bytes, written, steers] : regions) {
    if (!computes && written && bytes > 0 && !allocation_at(start)->dummy)
      std::memset(bytes_at(start), 0, bytes);
  }
  return computes;
}

void Work::end_at(double seconds) {
  clock_.advance_to(seconds);
  stream_->clock.advance_to(seconds);
}

DryRun*& dry_run() {
  thread_local DryRun* run = nullptr;
  return run;
}

const Work& launch_foreign(Stream* handle, const char* name) {
  if (dry_run() == nullptr) fault(name, " is not simulated outside LibTorch's operators");
  const Work& work = dry_run()->launch_on(handle);
  work.count(Count::kKernelLaunches);
  return work;
}

void stall(const Work& work, const std::atomic<bool>& ended) {
  const Lock lock;
  the<Contexts>().stalls.emplace_back(work.timestamp(), &ended);
}

bool is_stalled(const VectorClock& clock) {
  const Lock lock;
  return std::ranges::any_of(the<Contexts>().stalls, [&](const auto& entry) {
    return clock.knows(entry.first) && !*entry.second;
  });
}

VectorClock clock_of_gpu(int gpu) {
  const Lock lock;
  VectorClock clock;
  for (const Stream& stream : the<Contexts>().streams) {
    if (stream.gpu == gpu) clock.learn(stream.clock);
  }
  return clock;
}

void wait_for(const VectorClock& clock, int gpu) {
  while (is_stalled(clock)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const Lock lock;
  VectorClock& known = host_thread().clock;
  if (!known.knows(clock)) ++Machine::current().count(gpu, Count::kHostWaits);
  if (clock.seconds() > known.seconds()) known.advance_to(clock.seconds() + pricing::kWakeSeconds);
  known.learn(clock);
}

}  // namespace simulator
