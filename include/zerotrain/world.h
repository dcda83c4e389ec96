// The ranks of a job: one process and one device each.
//
// A call is "collective" if every rank must make it, in the same order as its other collective
// calls. One that has to wait for a rank that failed, died or is stuck throws PeerError.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <memory>

#include "zerotrain/errors.h"
#include "zerotrain/observer.h"
#include "zerotrain/settings.h"

namespace c10d {
class Store;
}

namespace zerotrain {

class Job;

// This rank's connection to the other ranks. Make one World, and keep it alive for longer than
// everything that uses it. It belongs to one thread. If an exception destroys it, the other ranks
// fail too.
class World {
 public:
  // Joins the ranks that torchrun, deepspeed, srun or mpirun started; without them, it is a world
  // of one. The settings give the time limits, and the master address if the environment does not.
  // Collective. Throws Error if a rank does not arrive.
  static World from_environment(const Settings& settings = {});

  // Joins the ranks through a c10d store that the program already has. The World shares ownership
  // of the store. Collective.
  static World from_store(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                          const Settings& settings = {});

  World(World&& other) noexcept;
  ~World();

  int rank() const;
  int size() const;
  // Collective.
  void barrier();

 private:
  friend class WorldAccess;
  explicit World(std::unique_ptr<Job> job);

  std::unique_ptr<Job> job_;
};

// Runs `body` on every rank, and catches what it throws. If a launcher started this process, or one
// CPU rank is enough, `body` runs in this process. Otherwise this program is started again for each
// rank, with `arguments` from argv[0] on, and must reach this call again; the first call then
// returns when all ranks have ended. The settings choose the ranks, GPUs, hosts, time limits and
// restarts. With the flag "hostfile", the hosts' standard error goes to the observer's `note`, and
// their standard output to its `text_generated`. Does not throw.
Outcome launch(const Settings& settings, const std::vector<std::string>& arguments,
               const std::function<void(World&)>& body, Observer& observer);

// Whether `launch` started this process.
bool is_launched_rank();

// The exit status and the message that an error stands for.
Outcome outcome_of(const std::exception& error);

}  // namespace zerotrain
