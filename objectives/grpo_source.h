#pragma once

#include "objectives/answer_passes.h"
#include "objectives/policy_loss.h"
#include "objectives/rewards/reward_set.h"
#include "objectives/rollouts.h"

namespace zerotrain {

// GRPO's steps. The model answers a batch of prompts, the rewards score the answers, and one or
// several steps then train on them. Everything that it is given must outlive it.
class GrpoSource final : public BatchSource {
 public:
  struct Parts {
    EngineCore& engine;
    // For the KL term. If it is null, the reference is the engine's model without its adapters.
    EngineCore* reference;
    RewardSet& rewards;
    int64_t total_steps;
    Log& log;
  };

  // `state` is empty, or what `state()` gave when the checkpoint was saved.
  GrpoSource(ObjectiveOptions options, BatchPlan batches, Rollouts rollouts, Parts parts,
             std::string_view state = {});

  // `position` advances only with the last update on a batch.
  StepBatch next(DataPosition& position) override;
  Metrics metrics_of(const StepBatch& step, std::span<const double> accumulators) const override;
  // The metrics include the "reward".
  std::optional<Metrics> evaluate(EngineCore& engine, const StopCheck& stops) override;
  std::string state() const override;

  // A batch of answers, for as long as steps train on it.
  struct Experience {
    struct Group {
      TokenIds prompt;
      std::vector<WeighedAnswer> answers;  // only those that add to the loss
    };

    std::string place;       // of its prompts in the data
    int64_t first_step = 0;  // the number of steps before its first update
    std::vector<Group> groups;
    int64_t unmasked_tokens = 0;
    int64_t loss_denominator = 0;
    SampleSize size;
    Metrics metrics;
  };

 private:
  // Returns a step that has only its metrics and its lines.
  StepBatch gather_experience(std::span<const int64_t> prompts);
  Experience experience_of(std::span<const AnsweredPrompt> prompts,
                           std::span<const double> advantages) const;
  // `finish` gets each batch with its answers.
  std::vector<Pass> passes(
      const std::function<void(TokenBatch&, std::span<WeighedAnswer* const>)>& finish);
  // Fills `field` of every answer with its tokens' log-probabilities under a model.
  void score_with(EngineCore& engine, bool without_adapters,
                  std::vector<float> WeighedAnswer::* field);
  void count_signal(std::span<const double> advantages);
  int64_t steps_done() const { return parts_.engine.progress().step; }
  // How many updates the batch has had; nothing if it is used up, or if there is none.
  std::optional<int64_t> updates_so_far() const;

  ObjectiveOptions options_;
  BatchPlan batches_;
  Rollouts rollouts_;
  Parts parts_;
  std::optional<Experience> experience_;
  bool has_had_signal_ = false;
  int64_t groups_without_signal_ = 0;  // in a row
};

// Throws DivergenceError if `state` is that of a GrpoSource whose rewards never told two answers
// apart.
void check_there_was_a_signal(std::string_view state);

}  // namespace zerotrain
