// Work runs at once. Vector clocks say whether a real GPU would have been bound to that order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace simulator {

// A point in the life of a stream or of a host thread.
struct Timestamp {
  int timeline = -1;
  int64_t time = 0;
};

// For each timeline, the last timestamp that is certain to have passed.
class VectorClock {
 public:
  bool knows(Timestamp timestamp) const {
    return timestamp.time == 0 || (timestamp.timeline < std::ssize(times_) &&
                                   times_[timestamp.timeline] >= timestamp.time);
  }

  bool knows(const VectorClock& other) const {
    for (int timeline = 0; timeline < std::ssize(other.times_); ++timeline) {
      if (!knows({timeline, other.times_[timeline]})) return false;
    }
    return true;
  }

  void learn(const VectorClock& other) {
    times_.resize(std::max(times_.size(), other.times_.size()));
    for (size_t i = 0; i < other.times_.size(); ++i)
      times_[i] = std::max(times_[i], other.times_[i]);
    advance_to(other.seconds_);
  }

  // The estimated time by which all that the clock knows has ended; see clock/timeline.h.
  double seconds() const { return seconds_; }
  void advance_to(double seconds) { seconds_ = std::max(seconds_, seconds); }

  // Returns the next timestamp of the clock's owner. Most streams are never used, so an owner gets
  // its timeline at its first tick.
  Timestamp tick(Timestamp& own) {
    static int timelines = 0;
    if (own.timeline < 0) own.timeline = timelines++;
    times_.resize(std::max<size_t>(times_.size(), own.timeline + 1));
    times_[own.timeline] = ++own.time;
    return own;
  }

 private:
  std::vector<int64_t> times_;
  double seconds_ = 0;
};

// Guards all of the simulator's state in this process. A thread may take it again.
class Lock {
 public:
  Lock();
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
};

// State that is made at first use and never destroyed: other libraries call in from their own
// constructors and destructors.
template <class State>
State& the() {
  static auto* const state = new State();
  return *state;
}

}  // namespace simulator
