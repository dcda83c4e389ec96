#include "runtime/training/run_sources.h"

#include "objectives/grpo_source.h"
#include "runtime/setup/frozen_model.h"

namespace zerotrain {
namespace {

RewardSet::Options reward_options(const TrainingPlan& plan, const Rewards& of_caller) {
  if (plan.placement().objective.rewards.empty())
    throw InputError(
        "--objective grpo needs --reward: exact, number, regex:PATTERN or FILE.py:FUNCTION");
  std::set<std::string> columns = plan.data.training.provenance().columns;
  if (plan.data.held_out) columns.merge(std::set(plan.data.held_out->provenance().columns));
  return {plan.placement().objective.rewards, of_caller, *plan.config().reward_timeout,
          std::move(columns)};
}

Rollouts rollouts_for(const TrainingPlan& plan, EngineCore& engine, bool is_held_out) {
  const Placement& placement = plan.placement();
  const Prompter& prompter = plan.data.prompter.value();
  GeneratorOptions generator = prompter.generator_options();
  generator.position = placement.pipeline_position();
  generator.blocks = placement.blocks_in_generation();
  generator.bounds = plan.run.generation.value();
  generator.sampling.seed = plan.start.seed;
  generator.hides_special_tokens = true;
  return {engine,
          placement.stored.architecture,
          {prompter.settings(), std::move(generator), /*draws_anew=*/!is_held_out}};
}

}  // namespace

std::string source_state_of(const std::optional<Checkpoint>& checkpoint) {
  return checkpoint ? checkpoint->own_file(kSourceStateFile).value_or("") : "";
}

// The pairs' sources come first, since a reference scores their pairs before the engine starts.
RunSources::RunSources(const TrainingPlan& plan, const Rewards& rewards, const Path& checkpoints,
                       const EngineBuilder& builder)
    : plan_(plan), builder_(builder) {
  const Placement& placement = plan.placement();
  const ObjectiveTraits& objective = placement.objective.traits();
  const bool has_work = plan.steps_done < plan.total_steps || plan.owes_validation();
  if (objective.takes_rewards)
    rewards_.emplace(reward_options(plan, rewards), builder.job(), builder.log());
  std::vector<ReferenceModel::Need> needs;
  if (objective.takes_reference && has_work) {
    const int rank = placement.position.samples.rank;
    auto training = std::make_unique<DatasetSource>(placement.objective, training_batches(), rank);
    needs.push_back(ReferenceModel::Need::of(*training, plan.start.position,
                                             plan.total_steps - plan.steps_done));
    training_ = std::move(training);
    if (plan.data.held_out) {
      auto held_out = std::make_unique<DatasetSource>(
          placement.objective, plan.run.evaluation_batches(*plan.data.held_out), rank);
      needs.push_back(ReferenceModel::Need::for_epoch_of(*held_out));
      held_out_ = std::move(held_out);
    }
  }
  reference_.emplace(plan.run, std::move(needs), plan.checkpoint ? &*plan.checkpoint : nullptr,
                     builder, checkpoints);
}

BatchPlan RunSources::training_batches() const {
  return plan_.run.training_batches(
      plan_.data.training,
      plan_.start.shuffled ? std::optional<uint64_t>(plan_.start.seed) : std::nullopt);
}

std::unique_ptr<BatchSource> RunSources::source_for(const BatchPlan& batches, EngineCore& engine,
                                                    bool is_held_out) {
  const ObjectiveOptions& objective = plan_.placement().objective;
  std::optional<Rollouts> rollouts;
  if (objective.rollouts) rollouts.emplace(rollouts_for(plan_, engine, is_held_out));
  if (objective.traits().takes_rewards) {
    return std::make_unique<GrpoSource>(objective, batches, std::move(rollouts.value()),
                                        GrpoSource::Parts{engine, frozen_.get(), rewards_.value(),
                                                          plan_.total_steps, builder_.log()},
                                        source_state_of(plan_.checkpoint));
  }
  return std::make_unique<DatasetSource>(objective, batches,
                                         plan_.placement().position.samples.rank,
                                         teacher_ ? &*teacher_ : nullptr, std::move(rollouts));
}

void RunSources::start(EngineCore& engine) {
  if (training_) return;
  if (plan_.frozen) frozen_ = builder_.start_beside(*plan_.frozen);
  if (plan_.placement().objective.traits().takes_teacher)
    teacher_.emplace(*frozen_,
                     shared_vocabulary(plan_.frozen.value().placement, plan_.placement()));
  training_ = source_for(training_batches(), engine, /*is_held_out=*/false);
  if (plan_.data.held_out)
    held_out_ = source_for(plan_.run.evaluation_batches(*plan_.data.held_out), engine,
                           /*is_held_out=*/true);
}

}  // namespace zerotrain
