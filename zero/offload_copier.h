#pragma once

#include "zero/layout.h"

namespace zerotrain {

// For measuring how much of the copies to the host is hidden.
struct CopyHandicap {
  double bytes_per_second = 0;  // 0 is as fast as they go
  bool blocking = false;        // the caller waits for each
};

// Moves a stripe's worth of state between the device, the host and the disk. Nothing here waits: a
// window is free again when the work that was submitted on it is done.
class OffloadCopier {
 public:
  OffloadCopier(const Layout& layout, MemoryTracker& memory_tracker, CopyHandicap handicap = {});

  // Between any two memories. It converts between types only within one.
  void copy(const Buffer& target, const Buffer& source);

  // `buffer` if it lies in `memory`; otherwise a window there of its size and type. The next calls
  // take other windows, but only a few, so use it at once.
  Buffer room_for(const Buffer& buffer, Memory memory);
  // The same, with the buffer's elements in it.
  Buffer bring(const Buffer& buffer, Memory memory);

 private:
  struct Ring {
    Buffers windows;
    size_t next = 0;
  };

  void download(const Buffer& target, const Buffer& source) const;

  Device& device_;
  CopyHandicap handicap_;
  std::map<Memory, Ring> rings_;
};

}  // namespace zerotrain
