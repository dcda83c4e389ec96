// Decides who may join a job. Any process can reach the job's store, for example a second job that
// is started with the same address and port. So the job's keys lie under its identity, which a
// process learns only by registering, and a process that is refused has changed nothing.
#pragma once

#include "comm/job/store.h"

namespace zerotrain {

// What a process registers as: a host, in a job that our launcher starts, or else a rank.
struct MemberInfo {
  const char* kind;  // "host" or "rank"
  int number = 0;
  int count = 1;
  std::string job_name;  // the scheduler's name for the job, if any
};

// Returns the job's identity, which member 0 generates. The other members wait for it, and call
// `poll` meanwhile. Throws InputError if the store is another job's, and Error if member 0 does not
// arrive.
std::string register_member(
    const Store& store, const MemberInfo& member, const TimeLimits& limits,
    const std::function<void()>& poll = [] {});

// Frees a member's number for the process that a launcher may start in its place.
void unregister_member(const Store& store, int number);

}  // namespace zerotrain
