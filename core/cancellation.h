#pragma once

#include <atomic>

#include "core/error.h"

namespace zerotrain {

// Ends waits that would never return because another rank is gone. Every wait that depends on a
// peer polls it. Safe from any thread.
class Cancellation {
 public:
  void cancel() { cancelled_ = true; }
  bool cancelled() const { return cancelled_; }

  void check() const {
    if (cancelled()) throw PeerError("lost contact with the other ranks");
  }

 private:
  std::atomic<bool> cancelled_ = false;
};

}  // namespace zerotrain
