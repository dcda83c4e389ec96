#pragma once

#include <atomic>
#include <mutex>

#include "core/error.h"

namespace zerotrain {

// Ends waits that would never return because another rank is gone. Every wait that depends on a
// peer polls it. Safe from any thread.
class Cancellation {
 public:
  void cancel(const std::string& reason = "lost contact with the other ranks") {
    std::call_once(once_, [&] {
      reason_ = reason;
      cancelled_ = true;
    });
  }
  bool cancelled() const { return cancelled_; }

  void check() const {
    if (cancelled()) throw PeerError("{}", reason_);
  }
  // From a wait. The count of these tells a rank that waits from one that is stuck.
  void poll() const {
    polls_.fetch_add(1, std::memory_order_relaxed);
    check();
  }
  uint64_t polls() const { return polls_; }
  // When a wait has ended, or other work has got further. The count of these tells ranks that are
  // slow from ranks that hang.
  void advance() const { progress_.fetch_add(1, std::memory_order_relaxed); }
  uint64_t progress() const { return progress_; }

 private:
  std::once_flag once_;
  std::string reason_;
  std::atomic<bool> cancelled_ = false;
  mutable std::atomic<uint64_t> polls_ = 0;
  mutable std::atomic<uint64_t> progress_ = 0;
};

}  // namespace zerotrain
