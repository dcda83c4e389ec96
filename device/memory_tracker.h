#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/file.h"
#include "device/device.h"
#include "zerotrain/observer.h"

namespace zerotrain {

enum class Category : uint8_t {
  kWeights,
  kGradients,
  kOptimizer,
  kGatherBuffers,
  kStaging,
  kActivations,
  kCache,
};
inline constexpr std::array kCategories = {
    Category::kWeights, Category::kGradients,   Category::kOptimizer, Category::kGatherBuffers,
    Category::kStaging, Category::kActivations, Category::kCache};

const char* name_of(Category category);

struct Place {
  Memory memory = Memory::kDevice;
  bool pinned = true;  // for host memory
  Path folder;         // for the disk
};

struct Allocation {
  Category category = Category::kStaging;
  int64_t count = 0;
  DType dtype = DType::kFp32;
  Place place;

  int64_t bytes() const { return count * size_of(dtype); }
};

// Bytes, by memory and category.
class MemoryUsage {
 public:
  void add(const Allocation& allocation, int times = 1);
  void add(const MemoryUsage& other);

  int64_t of(Memory memory, Category category) const;
  int64_t of(Memory memory) const;
  int64_t pinned() const { return pinned_; }
  // What a GPU's driver would add to the device's allocations, by rounding them up to its pages.
  int64_t page_padding() const { return page_padding_; }
  // For example, "weights 1.2 GiB, gradients ...".
  std::string summary(Memory memory) const;

 private:
  std::map<std::pair<Memory, Category>, int64_t> bytes_;
  int64_t pinned_ = 0;
  int64_t page_padding_ = 0;
};

// Allocates all long-lived memory of a rank, and counts it until the last handle is gone. Disk
// space is counted for as long as the tracker lives. Activations on the device come from LibTorch's
// allocator and are not counted.
class MemoryTracker {
 public:
  MemoryTracker(Device& device, Log& log);

  // Returns a zeroed buffer. If host memory cannot be pinned, it warns once and goes on unpinned.
  // When memory runs out, it throws a CapacityError that lists what is allocated.
  Buffer allocate(Allocation allocation);

  MemoryUsage usage() const;
  int64_t peak_device_bytes() const;
  // The error for when `wanted` does not fit. It says what is allocated, and what to do about it.
  CapacityError out_of_memory(std::string_view wanted) const;

  Device& device() const { return device_; }

 private:
  struct Accounts;

  std::shared_ptr<void> allocate_on_host(Allocation& allocation);

  Device& device_;
  Log& log_;
  std::shared_ptr<Accounts> accounts_;
  std::map<Path, std::shared_ptr<SwapFile>> files_;
  bool pinning_failed_ = false;
};

}  // namespace zerotrain
