#pragma once

#include "objectives/rewards/python_rewards.h"
#include "objectives/rewards/reward_spec.h"

namespace zerotrain {

// All ranks throw this together, between two steps, so the run can still save.
class RewardFailed : public InputError {
 public:
  using InputError::InputError;
};

struct ScoredAnswers {
  // For each answer, the weighted sum of its rewards; NaN if none applies.
  std::vector<double> totals;
  std::map<std::string, std::vector<double>> by_reward;     // NaN where it does not apply
  Metrics metrics;                                          // those that the rewards have logged
  std::map<std::string, std::vector<std::string>> columns;  // likewise; only on rank 0
};

// A run's rewards. Rank 0 calls them, and the other ranks get the results. The constructor and
// `score` are collective, and throw RewardFailed.
class RewardSet {
 public:
  struct Options {
    std::vector<RewardSpec> specs;
    Rewards of_caller;
    double timeout = 0;             // for a call into Python
    std::set<std::string> columns;  // of any record
  };

  RewardSet(Options options, Job& job, Log& log);

  ScoredAnswers score(const RewardBatch& batch);

 private:
  Reward load(const RewardSpec& spec, Log& log);
  // Calls `work` on rank 0 with each reward's index, and gives all ranks the results.
  Json for_each_reward(const std::function<Json(size_t index)>& work);

  Options options_;
  Job& job_;
  std::map<std::optional<Path>, PythonRewards> python_;  // by file
  std::vector<Reward> rewards_;
};

}  // namespace zerotrain
