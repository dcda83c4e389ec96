#pragma once

#include "core/file.h"

namespace zerotrain {

// Disk space for state that does not fit in RAM. The file has no name, so nothing is left of it
// however the process ends. It bypasses the page cache where the file system allows that.
class SwapFile {
 public:
  // Creates the folder if need be.
  explicit SwapFile(const Path& folder);

  // Reserves more bytes, which read as zero, and returns their offset. Throws CapacityError if the
  // disk is full.
  int64_t extend(int64_t bytes);

  // Several threads may read and write at once, in ranges that came from different calls of
  // `extend`.
  void read(int64_t offset, void* data, int64_t bytes) const;
  void write(int64_t offset, const void* data, int64_t bytes) const;

 private:
  File file_;
  int64_t size_ = 0;
};

}  // namespace zerotrain
