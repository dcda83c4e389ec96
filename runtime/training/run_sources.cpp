#include "runtime/training/run_sources.h"

namespace zerotrain {
namespace {

using Need = ReferenceModel::Need;

std::vector<Need> needs_of(DatasetSource& training, std::optional<DatasetSource>& held_out,
                           const TrainingPlan& plan) {
  if (plan.steps_done >= plan.total_steps && !plan.owes_validation()) return {};
  std::vector<Need> needs = {
      Need::of(training, plan.start.position, plan.total_steps - plan.steps_done)};
  if (held_out) needs.push_back(Need::for_epoch_of(*held_out));
  return needs;
}

}  // namespace

RunSources::RunSources(const TrainingPlan& plan, const Path& checkpoints,
                       const EngineBuilder& builder)
    : training(plan.run.training_source(
          plan.data.training,
          plan.start.shuffled ? std::optional<uint64_t>(plan.start.seed) : std::nullopt)),
      held_out(plan.data.held_out ? std::optional(plan.run.evaluation_source(*plan.data.held_out))
                                  : std::nullopt),
      reference(plan.run, needs_of(training, held_out, plan),
                plan.checkpoint ? &*plan.checkpoint : nullptr, builder, checkpoints) {}

}  // namespace zerotrain
