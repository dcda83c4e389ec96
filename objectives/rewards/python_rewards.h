// Calls reward functions in a Python process. python/zerotrain/_rewards.py is the other side: each
// request and each reply is a line of JSON.
#pragma once

#include <set>

#include "comm/job/job.h"
#include "core/child_process.h"
#include "core/json.h"
#include "zerotrain/observer.h"
#include "zerotrain/reward.h"

namespace zerotrain {

// The path of the socket on which the Python module serves its caller's functions.
constexpr const char* kRewardSocketVariable = "ZEROTRAIN_REWARDS";

// Its methods throw Error, with a message that continues "the reward NAME".
class PythonRewards {
 public:
  // With a `file`, this starts an interpreter for it. Otherwise it connects to the Python module.
  // A call may take up to `timeout` seconds, and counts as the job's progress meanwhile.
  PythonRewards(const std::optional<Path>& file, double timeout, Job& job, Log& log);
  PythonRewards(const PythonRewards&) = delete;
  PythonRewards& operator=(const PythonRewards&) = delete;
  ~PythonRewards();

  void check_has(const std::string& function) { ask({{"function", function}}); }
  // `columns` are those of all records, so a record that lacks one passes None.
  RewardScores score(const std::string& function, const RewardBatch& batch,
                     const std::set<std::string>& columns);

 private:
  Json ask(const Json& request);
  int socket() const { return process_ ? process_->input.get() : connection_.get(); }
  void read_output();
  void show_output();
  [[noreturn]] void fail(const std::string& what);
  std::string how_it_ended();

  std::optional<ChildProcess> process_;
  Descriptor connection_;
  double timeout_;
  Job& job_;
  Log& log_;
  std::string printed_;  // by the process, and not shown yet
};

}  // namespace zerotrain
