#pragma once

#include <memory>
#include <vector>

#include "core/slice.h"
#include "device/aten.h"

namespace zerotrain {

class Stream;
class SwapFile;

// Where a buffer is stored, from the nearest to the farthest. CPU ranks also distinguish device
// memory from host memory.
enum class Memory : uint8_t { kDevice, kHost, kDisk };

// Marks the end of one task on a stream.
class Event {
 public:
  explicit Event(const Stream& stream) : stream_(&stream) {}
  virtual ~Event() = default;

  // Blocks the calling thread until the work is done. Throws what the work threw.
  virtual void wait() const = 0;
  virtual bool done() const = 0;

  bool is_on(const Stream& stream) const { return stream_ == &stream; }

 private:
  const Stream* stream_;
};

using EventPtr = std::shared_ptr<const Event>;

// A handle to memory that remembers who last wrote and read it, so that streams can order their
// work by themselves. Copies and slices share that record. Only the thread that submits work may
// use a buffer.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(at::Tensor tensor, Memory memory = Memory::kDevice)
      : tensor_(std::move(tensor)), memory_(memory), uses_(std::make_shared<Uses>()) {}
  // A buffer in a newly reserved range of the file. Its tensor has a size and a type, but no
  // elements.
  static Buffer on_disk(std::shared_ptr<SwapFile> file, int64_t count, DType dtype);

  // Touch the elements only inside work that declared this buffer, or after `wait`.
  const at::Tensor& tensor() const { return tensor_; }
  bool defined() const { return tensor_.defined(); }
  int64_t size() const { return tensor_.numel(); }
  int64_t bytes() const { return size() * tensor_.element_size(); }
  DType dtype() const { return dtype_of(tensor_); }
  Memory memory() const { return memory_; }

  Buffer slice(Range range) const;
  // A slice that tracks its own reads and writes, so that work on it does not wait for work on the
  // rest. The original buffer must not be used afterwards.
  Buffer split_off(Range range) const;
  // The same bytes as elements of another type.
  Buffer reinterpret(DType dtype) const;

  // Blocks the calling thread until all submitted work on this buffer is done.
  void wait() const;

 private:
  friend class Stream;

  struct Uses {
    EventPtr write;
    std::vector<EventPtr> reads;  // the latest read on each stream since the write
  };

  int64_t place_in_file() const;
  bool starts_with(const Buffer& other) const;

  at::Tensor tensor_;
  Memory memory_ = Memory::kDevice;
  std::shared_ptr<Uses> uses_;
  std::shared_ptr<SwapFile> file_;
  int64_t file_offset_ = 0;
};

using Buffers = std::vector<Buffer>;

}  // namespace zerotrain
