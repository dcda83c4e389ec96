#pragma once

#include "comm/job/store.h"

namespace zerotrain {

// Our own launcher passes its process id and the job's identity to its ranks in these variables.
constexpr const char* kLauncherVariable = "ZEROTRAIN_LAUNCHER";
constexpr const char* kIdentityVariable = "ZEROTRAIN_JOB";
constexpr int kDefaultMasterPort = 29500;

// Who this process is in the job.
struct Membership {
  int rank = 0;
  int size = 1;
  // If the launcher does not give the local rank and size, they are worked out once the ranks have
  // met.
  std::optional<int> local_rank;
  std::optional<int> local_size;
  Address master;
  bool launcher_serves_store = false;  // otherwise rank 0 does
  std::string attempt = "0";           // tells a restarted job from the one before
  std::string launcher;                // the launcher's name, for messages
  std::optional<int> own_launcher;     // the process id of our own launcher, if it is used
  std::string job_name;                // the scheduler's name for the job, if any
  bool is_slurm_task = false;
  TimeLimits limits;

  // Reads the environment variables of torchrun, deepspeed, our own launcher, mpirun or srun, and
  // returns nothing if none are set. A host or port in `master` overrides the environment. Throws
  // InputError.
  static std::optional<Membership> from_environment(const Address& master = {});
};

}  // namespace zerotrain
