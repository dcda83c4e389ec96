// DeepSpeed's hostfile, with a line such as "host1 slots=8" for each host.
#pragma once

#include "runtime/config/run_config.h"

namespace zerotrain {

struct Host {
  std::string destination;  // as ssh takes it, which may be user@name
  int ranks = 1;
  std::vector<int> listed_gpus;  // this host's part of --include or --exclude

  std::string name() const { return destination.substr(destination.rfind('@') + 1); }
};

// The hosts of --hostfile that --include, --exclude and --nnodes leave, in the file's order. Each
// has a rank for each slot that is left, unless --nproc is given. Throws InputError.
std::vector<Host> choose_hosts(const RunConfig& config, Log& log);

// For `plan`: the config with the --nnodes and --nproc that its hostfile stands for, if it has one.
RunConfig with_sizes_of_hosts(RunConfig config, Log& log);

}  // namespace zerotrain
