// The one device of a rank: its memory and its streams.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "core/cancellation.h"
#include "device/stream.h"

namespace zerotrain {

// The properties of a device that settings depend on. A plan can describe a device that is not
// present.
struct DeviceKind {
  std::string name;
  bool gpu = false;
  bool has_bf16 = false;
  bool has_fp8 = false;
  // The fields below are known only for a GPU that is present.
  std::string uuid;
  int major_capability = 0;
  int64_t shared_memory_bytes = 0;  // the most that a thread block can ask for
};

class Device {
 public:
  virtual ~Device() = default;

  virtual at::Device aten() const = 0;
  virtual DeviceKind kind() const = 0;

  // Zeroed memory of exactly this size, ready for any stream, or null if it is not available.
  // Allocate through a MemoryTracker, which counts the bytes.
  virtual std::shared_ptr<void> allocate(int64_t bytes) = 0;
  // Zeroed pinned host memory, which the device copies to and from at full speed, or null if it is
  // not available.
  virtual std::shared_ptr<void> allocate_pinned(int64_t bytes) = 0;

  virtual int64_t free_bytes() const = 0;
  // Makes free what LibTorch's allocator keeps for later tensors.
  virtual void release_cached_memory() {}
  // The most memory that this rank has used, activations included. For a CPU rank, that is its peak
  // RSS.
  virtual int64_t peak_bytes() const = 0;

  // Whether memory that should be dead is to be filled with NaN; see `make_cpu_device`.
  virtual bool poisons() const { return false; }

  Stream& stream(Lane lane) const { return *streams_[static_cast<size_t>(lane)]; }
  // The compute stream runs its work on the calling thread. LibTorch's allocator recycles tensors
  // in this stream's order, so the other streams may touch only buffers from a MemoryTracker.
  Stream& compute() const { return stream(Lane::kCompute); }
  Stream& gather() const { return stream(Lane::kGather); }
  Stream& reduce() const { return stream(Lane::kReduce); }
  // The stream that computes in the device's memory or in the host's.
  Stream& computing_in(Memory memory) const {
    return stream(memory == Memory::kDevice ? Lane::kCompute : Lane::kHost);
  }

  // Copies within one kind of memory, or between the host and the device or the disk. A copy
  // between two kinds keeps both buffers alive until it is done, so they may be any tensors.
  void copy(const Buffer& target, const Buffer& source) const;

  void record_in(Timeline* timeline) const;

 protected:
  void set_stream(Lane lane, std::unique_ptr<Stream> stream) {
    streams_[static_cast<size_t>(lane)] = std::move(stream);
  }

 private:
  std::array<std::unique_ptr<Stream>, kLaneCount> streams_;
};

// Each side stream of a CPU device has a worker thread. `stress_seed` turns on the test mode that
// exposes a missing dependency: streams pause at random, and released all-gather buffers are filled
// with NaN.
std::unique_ptr<Device> make_cpu_device(std::optional<uint64_t> stress_seed = std::nullopt);

// Makes GPU `index` current for the calling thread, and touches no other.
std::unique_ptr<Device> make_cuda_device(int index,
                                         const std::shared_ptr<Cancellation>& cancellation);

// The number of GPUs. It is 0 without a driver, or in a build without CUDA.
int cuda_device_count();
// The CUDA runtime's version, such as "13.0". It is empty in a build without CUDA.
std::optional<std::string> cuda_version();

// Whether this CPU has matrix instructions for the type.
bool cpu_computes_in(DType dtype);

}  // namespace zerotrain
