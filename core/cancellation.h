#pragma once

#include <atomic>
#include <mutex>

#include "core/error.h"

namespace zerotrain {

// Ends waits that would never return because another rank is gone. Every wait that depends on a
// peer polls this object. Any thread may use it.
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
  // Called repeatedly during a wait. The number of polls tells a waiting rank from a stuck one.
  void poll() const {
    polls_.fetch_add(1, std::memory_order_relaxed);
    check();
  }
  uint64_t polls() const { return polls_; }
  // Called when a wait has ended or other work has progressed. The number of calls tells slow ranks
  // from ranks that hang.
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
