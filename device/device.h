// The one device of a rank: its memory and its streams.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "core/cancellation.h"
#include "device/stream.h"

namespace zerotrain {

// What settings depend on. A plan can name a device that is not there.
struct DeviceKind {
  std::string name;
  bool gpu = false;
  bool has_bf16 = false;
  // The rest is known only of a GPU that is there.
  std::string uuid;
  int major_capability = 0;
  int64_t shared_memory_bytes = 0;  // the most that a thread block can ask for
};

class Device {
 public:
  virtual ~Device() = default;

  virtual at::Device aten() const = 0;
  virtual DeviceKind kind() const = 0;

  // Zeroed memory of exactly this size, ready for any stream, or null if there is none to be had.
  // Use a Ledger, which counts it.
  virtual std::shared_ptr<void> allocate(int64_t bytes) = 0;
  // The same in host memory that the device copies to and from at full speed.
  virtual std::shared_ptr<void> allocate_pinned(int64_t bytes) = 0;

  virtual int64_t free_bytes() const = 0;
  // The most that this rank has taken, activations included. For a CPU rank, its peak RSS.
  virtual int64_t peak_bytes() const = 0;

  // Whether memory that should be dead is to be filled with NaN; see `make_cpu_device`.
  virtual bool poisons() const { return false; }

  Stream& stream(Lane lane) const { return *streams_[static_cast<size_t>(lane)]; }
  // Runs its work on the calling thread. LibTorch's allocator recycles tensors in this stream's
  // order, so the others may touch only a ledger's buffers.
  Stream& compute() const { return stream(Lane::kCompute); }
  Stream& gather() const { return stream(Lane::kGather); }
  Stream& reduce() const { return stream(Lane::kReduce); }
  // The stream that computes in the device's memory or in the host's.
  Stream& computing_in(Memory memory) const {
    return stream(memory == Memory::kDevice ? Lane::kCompute : Lane::kHost);
  }

  // Copies within one memory, or between the host's and another. Between two, it keeps both buffers
  // alive until it is done, so they may be any tensors.
  void copy(const Buffer& target, const Buffer& source) const;

  void record_in(Timeline* timeline) const;

 protected:
  void set_stream(Lane lane, std::unique_ptr<Stream> stream) {
    streams_[static_cast<size_t>(lane)] = std::move(stream);
  }

 private:
  std::array<std::unique_ptr<Stream>, kLaneCount> streams_;
};

// Each side stream has a worker thread. `stress_seed` turns on the test mode that exposes a missing
// dependency: streams pause at random, and released slots are poisoned.
std::unique_ptr<Device> make_cpu_device(std::optional<uint64_t> stress_seed = std::nullopt);

// Makes GPU `index` current for the calling thread, and touches no other.
std::unique_ptr<Device> make_cuda_device(int index,
                                         const std::shared_ptr<Cancellation>& cancellation);

// 0 without a driver, or in a build without CUDA.
int cuda_device_count();
// Of the runtime, such as "13.0"; nothing in a build without CUDA.
std::optional<std::string> cuda_version();

// Whether this CPU has matrix instructions for the type.
bool cpu_computes_in(DType dtype);

}  // namespace zerotrain
