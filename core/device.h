// The one device of a rank: its memory and its streams.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/cancellation.h"
#include "core/stream.h"

namespace zerotrain {

enum class Memory : uint8_t {
  kDevice,
  kPinned,  // host memory that the device copies to and from without blocking the host
};

class Device {
 public:
  virtual ~Device() = default;

  virtual at::Device aten() const = 0;
  virtual std::string description() const = 0;
  // Whether the hardware multiplies matrices of this type.
  virtual bool computes_in(DType dtype) const = 0;

  // Zeroed memory of exactly this size, ready for any stream, or null if there is none left.
  // Use a Ledger, which counts it.
  virtual std::shared_ptr<void> allocate(int64_t bytes, Memory memory) = 0;

  // Whether memory that should be dead is to be filled with NaN; see `make_cpu_device`.
  virtual bool poisons() const { return false; }

  // Runs its work on the calling thread. Only it may touch tensors from outside the ledger, since
  // LibTorch's allocator recycles them in this stream's order.
  Stream& compute() const { return *compute_; }
  Stream& gather() const { return *gather_; }
  Stream& reduce() const { return *reduce_; }
  Stream& upload() const { return *upload_; }
  Stream& download() const { return *download_; }

 protected:
  std::unique_ptr<Stream> compute_, gather_, reduce_, upload_, download_;
};

// Each side stream has a worker thread. `stress_seed` turns on the test mode that exposes a missing
// dependency: streams pause at random, and released slots are poisoned.
std::unique_ptr<Device> make_cpu_device(std::optional<uint64_t> stress_seed = std::nullopt);

// Makes GPU `index` current for the calling thread, and touches no other.
std::unique_ptr<Device> make_cuda_device(int index,
                                         const std::shared_ptr<Cancellation>& cancellation);

// 0 without a driver, or in a build without CUDA.
int cuda_device_count();
bool built_with_cuda();

// Whether this CPU has matrix instructions for the type.
bool cpu_computes_in(DType dtype);

}  // namespace zerotrain
