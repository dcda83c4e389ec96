// The free space on file systems.
#pragma once

#include "core/file.h"

namespace zerotrain {

// The file system that a folder is on, or would be on once it is made.
class Disk {
 public:
  explicit Disk(const Path& folder);

  // The folder itself, or its nearest ancestor that exists.
  const Path& folder() const { return folder_; }
  int64_t free_bytes() const;

  bool operator==(const Disk& other) const { return device_ == other.device_; }

 private:
  Path folder_;
  uint64_t device_ = 0;
};

}  // namespace zerotrain
