// The rendezvous of a job's ranks.
#pragma once

#include "comm/job/membership.h"

namespace zerotrain {

struct Peer {
  std::string host;
  std::string machine;  // equal for processes that see each other in /proc; containers differ
  int process = 0;

  static Peer self();

  // `is_dead` and `is_stopped` are valid only for a process on this machine.
  bool is_dead() const;
  bool is_stopped() const;
};

// Waits until every rank has signed in, and returns them. Throws Error that says who is missing,
// and InputError if they disagree on the job's size or run different versions. Calls `poll`
// meanwhile.
std::vector<Peer> meet(const Store& store, const Membership& member,
                       const std::function<void()>& poll);

}  // namespace zerotrain
