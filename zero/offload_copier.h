#pragma once

#include "zero/layout.h"

namespace zerotrain {

// Slows the copies to the host on purpose, to measure how much of their time is hidden.
struct CopyHandicap {
  double bytes_per_second = 0;  // 0 for no limit
  bool blocking = false;        // the caller waits for each copy
};

// Moves state between the device, the host and the disk, one bucket at a time. No call blocks: a
// staging buffer is free again when the work that was submitted on it is done.
class OffloadCopier {
 public:
  OffloadCopier(const Layout& layout, MemoryTracker& memory_tracker, CopyHandicap handicap = {});

  // Copies between any two memories. Types may differ only if both buffers are in the same memory.
  void copy(const Buffer& target, const Buffer& source);

  // Returns `buffer` if it lies in `memory`, and otherwise a staging buffer there of the same size
  // and type. A few calls later that staging buffer is reused, so use it at once.
  Buffer staging_for(const Buffer& buffer, Memory memory);
  // Like `staging_for`, but also copies the elements of `buffer` into the result.
  Buffer bring(const Buffer& buffer, Memory memory);

 private:
  struct Ring {
    Buffers buffers;
    size_t next = 0;
  };

  void download(const Buffer& target, const Buffer& source) const;

  Device& device_;
  CopyHandicap handicap_;
  std::map<Memory, Ring> rings_;
};

}  // namespace zerotrain
