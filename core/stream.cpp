#include "core/stream.h"

namespace zerotrain {

Buffer Buffer::slice(Range range) const {
  Buffer part = *this;
  part.tensor_ = tensor_.narrow(0, range.begin, range.size());
  return part;
}

Buffer Buffer::reinterpret(DType dtype) const {
  Buffer other = *this;
  other.tensor_ = tensor_.view(scalar_type(dtype));
  return other;
}

void Buffer::wait() const {
  if (uses_->write) uses_->write->wait();
  for (const EventPtr& read : uses_->reads) read->wait();
}

void Stream::submit(const Access& access, Work work) {
  std::vector<EventPtr> after;
  const auto follow = [&](const EventPtr& event) {
    if (event && !event->is_on(*this)) after.push_back(event);
  };
  for (const Buffer& buffer : access.reads) follow(buffer.uses_->write);
  for (const Buffer& buffer : access.writes) {
    follow(buffer.uses_->write);
    std::ranges::for_each(buffer.uses_->reads, follow);
  }

  const EventPtr done = enqueue(std::move(after), std::move(work));

  for (const Buffer& buffer : access.reads) {
    std::erase_if(buffer.uses_->reads, [&](const EventPtr& read) { return read->is_on(*this); });
    buffer.uses_->reads.push_back(done);
  }
  for (const Buffer& buffer : access.writes) *buffer.uses_ = {.write = done};
}

void Stream::copy(const Buffer& target, const Buffer& source) {
  if (target.tensor().data_ptr() == source.tensor().data_ptr()) return;
  submit({.reads = {source}, .writes = {target}},
         [to = target.tensor(), from = source.tensor()] { to.copy_(from, /*non_blocking=*/true); });
}

void Stream::add(const Buffer& target, const Buffer& source) {
  submit({.reads = {source}, .writes = {target}},
         [to = target.tensor(), from = source.tensor()] { to.add_(from); });
}

void Stream::fill(const Buffer& target, double value) {
  submit({.writes = {target}}, [to = target.tensor(), value] {
    if (value == 0) {
      to.zero_();  // a memset
    } else {
      to.fill_(value);
    }
  });
}

}  // namespace zerotrain
