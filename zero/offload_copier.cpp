#include "zero/offload_copier.h"

#include <chrono>
#include <cmath>
#include <thread>

namespace zerotrain {

OffloadCopier::OffloadCopier(const Layout& layout, MemoryTracker& memory_tracker,
                             CopyHandicap handicap)
    : device_(memory_tracker.device()), handicap_(handicap) {
  for (const Windows& windows : {layout.device_windows, layout.host_windows}) {
    for (int i = 0; i < windows.count; ++i)
      rings_[windows.each.place.memory].windows.push_back(memory_tracker.allocate(windows.each));
  }
}

void OffloadCopier::copy(const Buffer& target, const Buffer& source) {
  const auto [nearer, farther] = std::minmax({target.memory(), source.memory()});
  if (nearer == Memory::kDevice && farther == Memory::kDisk) {
    copy(target, bring(source, Memory::kHost));
  } else if (source.memory() == Memory::kDevice && target.memory() == Memory::kHost) {
    download(target, source);
  } else {
    device_.copy(target, source);
  }
}

void OffloadCopier::download(const Buffer& target, const Buffer& source) const {
  if (handicap_.bytes_per_second > 0) {
    const std::chrono::duration<double> delay(static_cast<double>(source.bytes()) /
                                              handicap_.bytes_per_second);
    device_.stream(Lane::kDownload).submit({"throttle"}, {.reads = {source}}, [delay] {
      std::this_thread::sleep_for(delay);
    });
  }
  device_.copy(target, source);
  if (handicap_.blocking) target.wait();
}

Buffer OffloadCopier::room_for(const Buffer& buffer, Memory memory) {
  if (buffer.memory() == memory) return buffer;
  Ring& ring = rings_.at(memory);
  const Buffer& window = ring.windows[ring.next++ % ring.windows.size()];
  Buffer room = window.reinterpret(buffer.dtype()).slice({0, buffer.size()});
  if (device_.poisons()) device_.computing_in(memory).fill(room, NAN);
  return room;
}

Buffer OffloadCopier::bring(const Buffer& buffer, Memory memory) {
  Buffer near = room_for(buffer, memory);
  copy(near, buffer);
  return near;
}

}  // namespace zerotrain
