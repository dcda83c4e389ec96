#pragma once

#include <functional>

#include "core/buffer.h"

namespace zerotrain {

// What a piece of work touches. A buffer that it both reads and writes goes under `writes`.
struct Access {
  Buffers reads;
  Buffers writes;
};

// A queue of work that runs in order, beside other streams. Nobody places a wait by hand: work
// starts after the last write of what it reads, and after every earlier use of what it writes.
class Stream {
 public:
  using Work = std::function<void()>;

  virtual ~Stream() = default;

  // On a CPU side stream `work` is called later, by another thread, so it must capture by value
  // and touch only the buffers declared. The compute stream calls it before `submit` returns.
  void submit(const Access& access, Work work);

  // These convert between types. `copy` does nothing if both are the same memory.
  void copy(const Buffer& target, const Buffer& source);
  void add(const Buffer& target, const Buffer& source);
  void fill(const Buffer& target, double value);

 private:
  virtual EventPtr enqueue(std::vector<EventPtr> after, Work work) = 0;
};

}  // namespace zerotrain
