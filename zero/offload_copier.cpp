#include "zero/offload_copier.h"

#include <chrono>
#include <cmath>
#include <thread>

namespace zerotrain {

OffloadCopier::OffloadCopier(const Layout& layout, MemoryTracker& memory_tracker,
                             CopyHandicap handicap)
    : device_(memory_tracker.device()), handicap_(handicap) {
  for (const StagingRing& planned : {layout.device_ring, layout.host_ring}) {
    for (int i = 0; i < planned.count; ++i)
      rings_[planned.each.place.memory].buffers.push_back(memory_tracker.allocate(planned.each));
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

Buffer OffloadCopier::staging_for(const Buffer& buffer, Memory memory) {
  if (buffer.memory() == memory) return buffer;
  Ring& ring = rings_.at(memory);
  const Buffer& staging = ring.buffers[ring.next++ % ring.buffers.size()];
  Buffer view = staging.reinterpret(buffer.dtype()).slice({0, buffer.size()});
  if (device_.poisons()) device_.computing_in(memory).fill(view, NAN);
  return view;
}

Buffer OffloadCopier::bring(const Buffer& buffer, Memory memory) {
  Buffer near = staging_for(buffer, memory);
  copy(near, buffer);
  return near;
}

}  // namespace zerotrain
