#include "device/memory_tracker.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <mutex>

#include "core/slice.h"
#include "device/host_memory.h"
#include "device/swap_file.h"

namespace zerotrain {

const char* name_of(Category category) {
  constexpr std::array kNames = {
      "weights",         "gradients",   "optimizer state", "all-gather buffers",
      "staging buffers", "activations", "KV cache"};
  return kNames.at(static_cast<size_t>(category));
}

void MemoryUsage::add(const Allocation& allocation, int times) {
  const Place& place = allocation.place;
  bytes_[{place.memory, allocation.category}] += times * allocation.bytes();
  if (place.memory == Memory::kHost && place.pinned) pinned_ += times * allocation.bytes();
  // Allocations of up to half a page share pages.
  constexpr int64_t kGpuPage = int64_t{2} << 20;
  if (place.memory == Memory::kDevice && allocation.bytes() > kGpuPage / 2)
    page_padding_ += times * (round_up(allocation.bytes(), kGpuPage) - allocation.bytes());
}

void MemoryUsage::add(const MemoryUsage& other) {
  for (const auto& [where, bytes] : other.bytes_) bytes_[where] += bytes;
  pinned_ += other.pinned_;
  page_padding_ += other.page_padding_;
}

int64_t MemoryUsage::of(Memory memory, Category category) const {
  const auto found = bytes_.find({memory, category});
  return found == bytes_.end() ? 0 : found->second;
}

int64_t MemoryUsage::of(Memory memory) const {
  int64_t total = 0;
  for (const Category category : kCategories) total += of(memory, category);
  return total;
}

std::string MemoryUsage::summary(Memory memory) const {
  std::vector<std::string> entries;
  for (const Category category : kCategories) {
    if (const int64_t bytes = of(memory, category); bytes > 0)
      entries.push_back(formatted("{} {}", name_of(category), human_bytes(bytes)));
  }
  return entries.empty() ? "nothing" : join(entries);
}

// The totals are behind a mutex, because a stream's worker may drop the last handle to a buffer.
struct MemoryTracker::Accounts {
  void add(const Allocation& allocation, int times) {
    const std::scoped_lock lock(mutex);
    usage.add(allocation, times);
    device_peak = std::max(device_peak, usage.of(Memory::kDevice));
  }

  std::mutex mutex;
  MemoryUsage usage;
  int64_t device_peak = 0;
};

MemoryTracker::MemoryTracker(Device& device, Log& log)
    : device_(device), log_(log), accounts_(std::make_shared<Accounts>()) {}

std::shared_ptr<void> MemoryTracker::allocate_on_host(Allocation& allocation) {
  if (allocation.place.pinned && !pinning_failed_) {
    if (std::shared_ptr<void> pinned = device_.allocate_pinned(allocation.bytes())) return pinned;
    pinning_failed_ = true;
    log_.warning(formatted(
        "cannot pin {} of host memory beside the {} pinned already, so copies to and from the GPU "
        "will be slower. Raise the limit on locked memory (ulimit -l unlimited, or Docker's "
        "--ulimit memlock=-1), or set pin_memory to false",
        human_bytes(allocation.bytes()), human_bytes(usage().pinned())));
  }
  allocation.place.pinned = false;
  return map_pages(allocation.bytes());
}

Buffer MemoryTracker::allocate(Allocation allocation) {
  const Memory memory = allocation.place.memory;
  if (memory == Memory::kDisk) {
    std::shared_ptr<SwapFile>& file = files_[allocation.place.folder];
    if (!file) file = std::make_shared<SwapFile>(allocation.place.folder);
    Buffer buffer = Buffer::on_disk(file, allocation.count, allocation.dtype);
    accounts_->add(allocation, 1);
    return buffer;
  }

  const at::Device where = memory == Memory::kHost ? at::Device(at::kCPU) : device_.aten();
  const at::TensorOptions options = at::TensorOptions(scalar_type(allocation.dtype)).device(where);
  if (allocation.count == 0) return Buffer(at::empty({0}, options), memory);
  const std::shared_ptr<void> owner =
      memory == Memory::kHost ? allocate_on_host(allocation) : device_.allocate(allocation.bytes());
  if (!owner) {
    throw out_of_memory(formatted("{} more of {} on the {}", human_bytes(allocation.bytes()),
                                  name_of(allocation.category),
                                  memory == Memory::kHost ? "host" : "device"));
  }
  accounts_->add(allocation, 1);
  const auto release = [owner, accounts = accounts_, allocation](void* /*data*/) {
    accounts->add(allocation, -1);
  };
  return Buffer(at::from_blob(owner.get(), {allocation.count}, release, options, where), memory);
}

MemoryUsage MemoryTracker::usage() const {
  const std::scoped_lock lock(accounts_->mutex);
  return accounts_->usage;
}

int64_t MemoryTracker::peak_device_bytes() const {
  const std::scoped_lock lock(accounts_->mutex);
  return accounts_->device_peak;
}

CapacityError MemoryTracker::out_of_memory(std::string_view wanted) const {
  const MemoryUsage held = usage();
  return CapacityError(
      "out of memory: cannot allocate {}. This rank holds {} on the device ({}), and {} on "
      "the host. \"zerotrain plan\" shows the settings that fit",
      wanted, held.summary(Memory::kDevice), device_.kind().name, held.summary(Memory::kHost));
}

}  // namespace zerotrain
