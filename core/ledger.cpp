#include "core/ledger.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <array>
#include <atomic>
#include <numeric>

namespace zerotrain {
namespace {

// In the order of Category.
constexpr std::array kCategoryNames = {"weights", "gradients", "optimizer", "slots", "staging"};

}  // namespace

// Atomic, because a stream's worker may drop the last handle to a buffer.
struct Ledger::Accounts {
  std::array<std::atomic<int64_t>, kCategoryNames.size()> device{};
  std::atomic<int64_t> pinned = 0;
  int64_t device_peak = 0;
};

Ledger::Ledger(Device& device) : device_(device), accounts_(std::make_shared<Accounts>()) {}

Buffer Ledger::allocate(Category category, int64_t count, DType dtype, Memory memory) {
  const bool pinned = memory == Memory::kPinned;
  const at::Device where = pinned ? at::Device(at::kCPU) : device_.aten();
  const at::TensorOptions options = at::TensorOptions(scalar_type(dtype)).device(where);
  if (count == 0) return Buffer(at::empty({0}, options));

  const int64_t bytes = count * size_of(dtype);
  const auto index = static_cast<size_t>(category);
  std::shared_ptr<void> owner = device_.allocate(bytes, memory);
  if (!owner) {
    throw CapacityError(
        "out of {} memory: no room for {} more of {}, beside {}. Use a higher ZeRO stage or more "
        "ranks",
        pinned ? "pinned host" : device_.description(), human_bytes(bytes), kCategoryNames[index],
        summary());
  }

  std::atomic<int64_t>* account = pinned ? &accounts_->pinned : &accounts_->device[index];
  *account += bytes;
  accounts_->device_peak =
      std::max(accounts_->device_peak,
               std::accumulate(accounts_->device.begin(), accounts_->device.end(), int64_t{0}));

  const auto release = [owner, accounts = accounts_, account, bytes](void* /*data*/) {
    *account -= bytes;
  };
  return Buffer(at::from_blob(owner.get(), {count}, release, options, where));
}

int64_t Ledger::device_bytes(Category category) const {
  return accounts_->device[static_cast<size_t>(category)];
}

int64_t Ledger::peak_device_bytes() const { return accounts_->device_peak; }

std::string Ledger::summary() const {
  std::vector<std::string> entries;
  for (size_t i = 0; i < kCategoryNames.size(); ++i) {
    if (const int64_t bytes = accounts_->device[i]; bytes > 0) {
      entries.push_back(formatted("{} {}", kCategoryNames[i], human_bytes(bytes)));
    }
  }
  return entries.empty() ? "nothing else" : join(entries);
}

}  // namespace zerotrain
