#pragma once

#include <memory>
#include <string>

#include "core/device.h"

namespace zerotrain {

enum class Category : uint8_t { kWeights, kGradients, kOptimizer, kSlots, kStaging };

// Allocates all long-lived memory of a rank, and counts it until the last handle is gone.
// Activations come from LibTorch's allocator and are not counted.
class Ledger {
 public:
  explicit Ledger(Device& device);

  // Zeroed. Throws CapacityError with the table of what is held.
  Buffer allocate(Category category, int64_t count, DType dtype, Memory memory = Memory::kDevice);

  int64_t device_bytes(Category category) const;
  int64_t peak_device_bytes() const;
  // "weights 1.2 GiB, gradients ...".
  std::string summary() const;

  Device& device() const { return device_; }

 private:
  struct Accounts;

  Device& device_;
  std::shared_ptr<Accounts> accounts_;
};

}  // namespace zerotrain
