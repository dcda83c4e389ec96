// Work runs at once. These clocks say whether a real card would have been bound to that order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace simulator {

// A point in the life of a stream or of a host thread.
struct Moment {
  int timeline = -1;
  int64_t time = 0;
};

// For each timeline, the last moment that is certain to have passed.
class Clock {
 public:
  bool knows(Moment moment) const {
    return moment.time == 0 ||
           (moment.timeline < std::ssize(times_) && times_[moment.timeline] >= moment.time);
  }

  bool knows(const Clock& other) const {
    for (int timeline = 0; timeline < std::ssize(other.times_); ++timeline) {
      if (!knows({timeline, other.times_[timeline]})) return false;
    }
    return true;
  }

  void learn(const Clock& other) {
    times_.resize(std::max(times_.size(), other.times_.size()));
    for (size_t i = 0; i < other.times_.size(); ++i)
      times_[i] = std::max(times_[i], other.times_[i]);
  }

  // The next moment of the clock's owner. Most streams are never used, so only now does it get a
  // timeline.
  Moment tick(Moment& own) {
    static int timelines = 0;
    if (own.timeline < 0) own.timeline = timelines++;
    times_.resize(std::max<size_t>(times_.size(), own.timeline + 1));
    times_[own.timeline] = ++own.time;
    return own;
  }

 private:
  std::vector<int64_t> times_;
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
