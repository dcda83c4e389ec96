// Who may join a job. Any process may find the job's store, as a second job does that is started
// with the same address and port. So the job's keys lie under its identity, which a process learns
// only with a seat, and one that is turned away has changed nothing.
#pragma once

#include "comm/job/store.h"

namespace zerotrain {

// A host's place in a job that our launcher starts, or a rank's in any other.
struct Seat {
  const char* kind;  // "host" or "rank"
  int number = 0;
  int count = 1;
  std::string job_name;  // a scheduler's, if it has given one
};

// Returns the job's identity, which seat 0 makes up; the others wait for that, and call `poll`
// meanwhile. Throws InputError if the store is another job's, and Error if seat 0 does not come.
std::string take_seat(
    const Store& store, const Seat& seat, const TimeLimits& limits,
    const std::function<void()>& poll = [] {});

// For the next process that a launcher starts in this one's place.
void give_up_seat(const Store& store, int number);

}  // namespace zerotrain
