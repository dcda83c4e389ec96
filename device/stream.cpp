#include "device/stream.h"

#include "core/error.h"
#include "device/swap_file.h"

namespace zerotrain {

void Stream::Task::run(const std::function<void(const Event&)>& wait,
                       const std::function<Stamp()>& now) {
  if (span) span->reached = now();
  for (const EventPtr& event : after) wait(*event);
  if (span) span->began = now();
  std::exchange(work, nullptr)();  // its captures are released before the work counts as done
  if (span) span->ended = now();
}

bool Stream::reaches(Memory memory) const {
  switch (lane_) {
    case Lane::kUpload:
    case Lane::kDownload:
    case Lane::kDirectCopy:
      return memory != Memory::kDisk;
    case Lane::kHost:
      return memory == Memory::kHost;
    case Lane::kDiskRead:
    case Lane::kDiskWrite:
      return memory != Memory::kDevice;
    default:
      return memory == Memory::kDevice;
  }
}

void Stream::submit(const Label& label, const Access& access, Work work) {
  std::vector<EventPtr> after;
  const auto follow = [&](const EventPtr& event) {
    if (event && !event->is_on(*this)) after.push_back(event);
  };
  for (const Buffer& buffer : access.reads) {
    ZEROTRAIN_ASSERT(reaches(buffer.memory()));
    follow(buffer.uses_->write);
  }
  for (const Buffer& buffer : access.writes) {
    ZEROTRAIN_ASSERT(reaches(buffer.memory()));
    follow(buffer.uses_->write);
    std::ranges::for_each(buffer.uses_->reads, follow);
  }

  const auto span =
      timeline_ != nullptr ? std::make_shared<PendingSpan>(PendingSpan{lane_, label}) : nullptr;
  const EventPtr done = enqueue({label, std::move(after), std::move(work), span});
  if (span) timeline_->add(span, done);

  for (const Buffer& buffer : access.reads) {
    std::erase_if(buffer.uses_->reads, [&](const EventPtr& read) { return read->is_on(*this); });
    buffer.uses_->reads.push_back(done);
  }
  for (const Buffer& buffer : access.writes) *buffer.uses_ = {.write = done};
}

void Stream::copy(const Buffer& target, const Buffer& source) {
  if (target.starts_with(source)) return;
  ZEROTRAIN_ASSERT(target.memory() == source.memory() || target.bytes() == source.bytes());
  submit({"copy"}, {.reads = {source}, .writes = {target}}, [target, source] {
    if (target.file_) {
      target.file_->write(target.place_in_file(), source.tensor().data_ptr(), source.bytes());
    } else if (source.file_) {
      source.file_->read(source.place_in_file(), target.tensor().data_ptr(), target.bytes());
    } else {
      target.tensor().copy_(source.tensor(), /*non_blocking=*/true);
    }
  });
}

void Stream::add(const Buffer& target, const Buffer& source) {
  submit({"add"}, {.reads = {source}, .writes = {target}},
         [to = target.tensor(), from = source.tensor()] { to.add_(from); });
}

void Stream::fill(const Buffer& target, double value) {
  submit({"fill"}, {.writes = {target}}, [to = target.tensor(), value] {
    if (value == 0) {
      to.zero_();  // a memset
    } else {
      to.fill_(value);
    }
  });
}

}  // namespace zerotrain
