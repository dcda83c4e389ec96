// Streams, and the pieces of work on them.
#pragma once

#include <atomic>
#include <optional>
#include <span>

#include "tests/simulator/clock/prices.h"
#include "tests/simulator/gpu/vector_clock.h"
#include "tests/simulator/machine.h"

struct CUstream_st {  // NOLINT(readability-identifier-naming): CUDA's name
  int gpu = 0;
  simulator::VectorClock clock;
  simulator::Timestamp now;
};

namespace simulator {

using Stream = CUstream_st;

// The calling thread's device, as CUDA numbers them.
int& current_device();
// The GPU of the current device. The call gives this process a context on it.
int current_gpu();
bool has_context(int gpu);

Stream* new_stream();
// Null is the current GPU's default stream.
Stream& stream_of(Stream* handle);

// Memory that a piece of work reads, or writes and perhaps reads.
struct Region {
  const void* start = nullptr;
  size_t bytes = 0;
  bool written = false;
  bool steers = false;  // its values decide how much a kernel does, so the clock reads them
};

// A kernel, copy or collective. It runs after all earlier work on its stream, and after all work
// that the launching thread knows to have finished.
class Work {
 public:
  Work(Stream* handle, const char* name);

  const char* name() const { return name_; }
  Stream& stream() const { return *stream_; }
  int gpu() const { return gpu_; }
  Timestamp timestamp() const { return timestamp_; }
  const VectorClock& clock() const { return clock_; }
  void count(Count which, int64_t amount = 1) const {
    Machine::current().count(gpu_, which) += amount;
  }

  // Checks these accesses. Returns whether the caller is to compute the values.
  bool touch(std::span<const Region> regions) const;

  // Sets the estimated time at which the work ends, and its stream is free again.
  void end_at(double seconds);

 private:
  const char* name_;
  Stream* stream_;
  int gpu_;
  VectorClock clock_;
  Timestamp timestamp_;
};

// The host code of a LibTorch operator runs with launches that do nothing. If it made any, the
// operator's CPU kernel then gives the values.
struct DryRun {
  const char* name;
  std::optional<Work> work;              // from its first launch
  int64_t launches = 0;                  // copies and memsets included
  std::vector<pricing::Matmul> matmuls;  // that cuBLAS was given
  bool is_strided = false;               // whether an elementwise kernel could not load vectors

  const Work& launch_on(Stream* handle) {
    ++launches;
    return work ? *work : work.emplace(handle, name);
  }
};

// The calling thread's dry run, or null.
DryRun*& dry_run();

// Counts the launch of a kernel that is not ours, which only a dry run can stand in for.
const Work& launch_foreign(Stream* handle, const char* name);

// Work that waits for another rank stalls all that follows it, until `ended` is set.
void stall(const Work& work, const std::atomic<bool>& ended);
bool is_stalled(const VectorClock& clock);

// A clock that knows all the work that a GPU's streams have been given.
VectorClock clock_of_gpu(int gpu);
// Blocks the calling thread until the clock's work has finished, which the thread knows from then
// on.
void wait_for(const VectorClock& clock, int gpu);

}  // namespace simulator
