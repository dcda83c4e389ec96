#pragma once

#include "comm/job/store.h"

namespace zerotrain {

// Our own launcher's ranks have its process id and their job's identity in these variables.
constexpr const char* kLauncherVariable = "ZEROTRAIN_LAUNCHER";
constexpr const char* kIdentityVariable = "ZEROTRAIN_JOB";
constexpr int kDefaultMasterPort = 29500;

// Who this process is in the job.
struct Membership {
  int rank = 0;
  int size = 1;
  // Those that are not known are worked out when the ranks have met.
  std::optional<int> local_rank;
  std::optional<int> local_size;
  Address master;
  bool launcher_serves_store = false;  // otherwise rank 0 does
  std::string attempt = "0";           // tells a restarted job from the one before
  std::string launcher;                // its name, for messages
  std::optional<int> own_launcher;     // its process id
  std::string job_name;                // a scheduler's, if it has given one
  bool is_slurm_task = false;
  TimeLimits limits;

  // From the variables of torchrun, deepspeed and our own launcher, of mpirun, or of srun; nothing
  // without them. What `master` has counts before the environment. Throws InputError.
  static std::optional<Membership> from_environment(const Address& master = {});
};

}  // namespace zerotrain
