#pragma once

#include <memory>
#include <vector>

#include "core/aten.h"
#include "core/slice.h"

namespace zerotrain {

class Stream;

// The end of one piece of work on a stream.
class Event {
 public:
  explicit Event(const Stream& stream) : stream_(&stream) {}
  virtual ~Event() = default;

  // Blocks the calling thread until the work is done. Throws what the work threw.
  virtual void wait() const = 0;

  bool is_on(const Stream& stream) const { return stream_ == &stream; }

 private:
  const Stream* stream_;
};

using EventPtr = std::shared_ptr<const Event>;

// A handle to memory that remembers who last wrote and read it, so that streams can order their
// work by themselves. Copies and slices share that record. It belongs to the one thread that
// submits work.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(at::Tensor tensor)
      : tensor_(std::move(tensor)), uses_(std::make_shared<Uses>()) {}

  // Touch the elements only inside work that declared this buffer, or after `wait`.
  const at::Tensor& tensor() const { return tensor_; }
  bool defined() const { return tensor_.defined(); }
  int64_t size() const { return tensor_.numel(); }
  DType dtype() const { return dtype_of(tensor_); }

  Buffer slice(Range range) const;
  // The same bytes as elements of another type.
  Buffer reinterpret(DType dtype) const;

  // Blocks the calling thread until all submitted work on this buffer is done.
  void wait() const;

 private:
  friend class Stream;

  struct Uses {
    EventPtr write;
    std::vector<EventPtr> reads;  // since the write; the latest of each stream
  };

  at::Tensor tensor_;
  std::shared_ptr<Uses> uses_;
};

using Buffers = std::vector<Buffer>;

}  // namespace zerotrain
