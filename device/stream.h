#pragma once

#include <functional>

#include "device/timeline.h"

namespace zerotrain {

// The buffers that a task touches. A buffer that it both reads and writes goes under `writes`.
struct Access {
  Buffers reads;
  Buffers writes;
};

// A queue of work that runs in order, beside other streams. Nobody places a wait by hand: work
// starts after the last write of what it reads, and after every earlier use of what it writes.
class Stream {
 public:
  using Work = std::function<void()>;

  explicit Stream(Lane lane) : lane_(lane) {}
  virtual ~Stream() = default;

  // On a side stream `work` may be called later, by another thread, so it must capture by value and
  // touch only the buffers declared. The compute stream calls it before `submit` returns. Throws if
  // a buffer lies where this stream could not reach it on a GPU.
  void submit(const Label& label, const Access& access, Work work);

  // `copy` and `add` convert between types within one kind of memory. `copy` does nothing if the
  // source and the target start at the same place.
  void copy(const Buffer& target, const Buffer& source);
  void add(const Buffer& target, const Buffer& source);
  void fill(const Buffer& target, double value);

  // Records each task's timing in `timeline`. Null stops the recording.
  void record_in(Timeline* timeline) { timeline_ = timeline; }

 protected:
  struct Task {
    Label label;
    std::vector<EventPtr> after;
    Work work;
    std::shared_ptr<PendingSpan> span;  // null unless a timeline wants it

    // Waits for each event of `after` and does the work, with stamps from `now`.
    void run(const std::function<void(const Event&)>& wait, const std::function<Stamp()>& now);
  };

 private:
  virtual EventPtr enqueue(Task task) = 0;
  bool reaches(Memory memory) const;

  Lane lane_;
  Timeline* timeline_ = nullptr;
};

}  // namespace zerotrain
