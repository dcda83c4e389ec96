#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "core/slice.h"
#include "core/text.h"
#include "zerotrain/process.h"

namespace zerotrain {
namespace {

// malloc serves the smaller tensors without going to the system.
constexpr int64_t kSmallestTensor = int64_t{1} << 15;
constexpr int64_t kAlignment = 64;
constexpr int64_t kHugePage = int64_t{1} << 21;

// A best-fit allocator that joins neighbouring gaps. The address space is reserved once and made
// accessible as needed.
class Arena {
 public:
  Arena(std::byte* base, int64_t capacity) : base_(base), capacity_(capacity) {}

  bool holds(const void* data) const { return data >= base_ && data < base_ + capacity_; }

  // Returns null if the system has no more memory.
  void* take(int64_t bytes) {
    bytes = round_up(bytes, kAlignment);
    const std::scoped_lock lock(mutex_);
    auto best = gaps_.end();
    for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
      if (gap->second >= bytes && (best == gaps_.end() || gap->second < best->second)) best = gap;
    }
    int64_t offset = top_;
    if (best != gaps_.end()) {
      offset = best->first;
      if (best->second > bytes) gaps_[offset + bytes] = best->second - bytes;
      gaps_.erase(best);
    } else if (open_up_to(top_ + bytes)) {
      top_ += bytes;
    } else {
      return nullptr;
    }
    taken_[offset] = bytes;
    return base_ + offset;
  }

  void give_back(void* data) {
    const std::scoped_lock lock(mutex_);
    const int64_t offset = static_cast<std::byte*>(data) - base_;
    Range gap{offset, offset + taken_.extract(offset).mapped()};
    if (const auto after = gaps_.extract(gap.end)) gap.end += after.mapped();
    if (auto before = gaps_.lower_bound(gap.begin); before != gaps_.begin()) {
      --before;
      if (before->first + before->second == gap.begin) gap.begin = gaps_.extract(before).key();
    }
    if (gap.end == top_) {
      top_ = gap.begin;
    } else {
      gaps_[gap.begin] = gap.size();
    }
  }

 private:
  bool open_up_to(int64_t end) {
    end = round_up(end, kHugePage);
    if (end <= open_) return true;
    if (end > capacity_ || ::mprotect(base_ + open_, end - open_, PROT_READ | PROT_WRITE) != 0)
      return false;
    open_ = end;
    return true;
  }

  std::byte* base_;
  int64_t capacity_;
  std::mutex mutex_;
  int64_t open_ = 0;  // this field and those below are guarded by mutex_
  int64_t top_ = 0;
  std::map<int64_t, int64_t> gaps_;  // sizes by offset, below the top
  std::map<int64_t, int64_t> taken_;
};

// The arena is global because LibTorch's deleters are plain functions. Tensors may outlive main, so
// it is never destroyed.
Arena* arena = nullptr;

void release(void* data) { arena->holds(data) ? arena->give_back(data) : c10::free_cpu(data); }

class ArenaAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    const auto bytes = static_cast<int64_t>(size);
    void* data = bytes < kSmallestTensor ? c10::alloc_cpu(size) : arena->take(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data != nullptr || bytes == 0, "Tried to allocate ",
                     human_bytes(bytes), ".");
    return {data, data, release, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* target, const void* source, size_t count) const override {
    default_copy_data(target, source, count);
  }
};

}  // namespace

void use_tensor_arena() {
  const int64_t capacity = 2 * ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  void* reserved =
      ::mmap(nullptr, capacity + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) return;  // the address space is limited; malloc will do
  ::madvise(reserved, capacity + kHugePage, MADV_HUGEPAGE);
  const int64_t past_huge_page = reinterpret_cast<intptr_t>(reserved) % kHugePage;
  arena = new Arena(static_cast<std::byte*>(reserved) + kHugePage - past_huge_page, capacity);
  c10::SetCPUAllocator(new ArenaAllocator, /*priority=*/1);
}

}  // namespace zerotrain
