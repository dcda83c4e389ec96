#pragma once

#include <functional>
#include <map>

#include "device/host_memory.h"
#include "runtime/launch/spawn.h"

namespace zerotrain {

// Child processes, by rank. None outlives this object, or the thread that made it.
class RankProcesses {
 public:
  RankProcesses() = default;
  RankProcesses(const RankProcesses&) = delete;
  ~RankProcesses();

  // Starts a rank with this process's environment, which `variables` extend and override.
  void start(int rank, const Path& program, std::vector<std::string> arguments,
             Variables variables);
  bool any_running() const { return !running_.empty(); }
  void signal(int number) const;

  // Calls failed(rank, how, likely cause) for each rank that has failed since the last call. `how`
  // is a phrase such as "was killed by signal 9 (Killed)", and the cause is a sentence or empty.
  void reap(const std::function<void(int, const std::string&, const std::string&)>& failed);

 private:
  std::string likely_cause(int signal) const;

  std::map<int, int> running_;  // ranks, by process id
  int64_t earlier_oom_kills_ = oom_kill_count();
};

}  // namespace zerotrain
