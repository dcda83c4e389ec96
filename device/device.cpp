#include "device/device.h"

namespace zerotrain {

void Device::copy(const Buffer& target, const Buffer& source) const {
  const Memory to = target.memory();
  const Memory from = source.memory();
  Stream* carrier = &computing_in(to);
  if (to != from) {
    carrier = &stream(to == Memory::kDevice   ? Lane::kUpload
                      : to == Memory::kDisk   ? Lane::kDiskWrite
                      : from == Memory::kDisk ? Lane::kDiskRead
                                              : Lane::kDownload);
  }
  carrier->copy(target, source);
}

void Device::record_in(Timeline* timeline) const {
  for (const std::unique_ptr<Stream>& recorded : streams_) recorded->record_in(timeline);
}

}  // namespace zerotrain
