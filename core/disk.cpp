#include "core/disk.h"

#include <sys/stat.h>

namespace zerotrain {

Disk::Disk(const Path& folder) : folder_(absolute(folder)) {
  struct stat status{};
  while (::stat(folder_.c_str(), &status) != 0 && folder_.has_relative_path())
    folder_ = folder_.parent_path();
  device_ = status.st_dev;
}

// Some file systems, such as those over object stores, have no size.
int64_t Disk::free_bytes() const {
  std::error_code unknown;
  const std::filesystem::space_info sizes = space(folder_, unknown);
  return unknown || sizes.capacity == 0
             ? INT64_MAX
             : static_cast<int64_t>(std::min<uintmax_t>(sizes.available, INT64_MAX));
}

}  // namespace zerotrain
