#include "device/buffer.h"

#include <ATen/ops/empty.h>

#include "device/swap_file.h"

namespace zerotrain {

Buffer Buffer::on_disk(std::shared_ptr<SwapFile> file, int64_t count, DType dtype) {
  Buffer buffer(at::empty({count}, at::dtype(scalar_type(dtype)).device(at::kMeta)), Memory::kDisk);
  buffer.file_offset_ = file->extend(buffer.bytes());
  buffer.file_ = std::move(file);
  return buffer;
}

Buffer Buffer::slice(Range range) const {
  Buffer part = *this;
  part.tensor_ = tensor_.narrow(0, range.begin, range.size());
  return part;
}

Buffer Buffer::split_off(Range range) const {
  Buffer part = slice(range);
  part.uses_ = std::make_shared<Uses>();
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

int64_t Buffer::place_in_file() const {
  return file_offset_ + tensor_.storage_offset() * tensor_.element_size();
}

bool Buffer::starts_with(const Buffer& other) const {
  if (file_ || other.file_) return file_ == other.file_ && place_in_file() == other.place_in_file();
  return tensor_.data_ptr() == other.tensor_.data_ptr();
}

}  // namespace zerotrain
