#include <cmath>

#include "runtime/commands/commands.h"
#include "runtime/setup/data_source.h"
#include "runtime/setup/reference_model.h"

namespace zerotrain {

Json evaluate(const RunConfig& config, Job& job, Observer& observer) {
  config.data.require();
  const EngineBuilder builder(config, job, observer);
  const Placement placement = builder.place(Purpose::kInference);
  const ObjectiveTraits& objective = placement.objective.traits();
  if (objective.takes_reference && !config.reference.given())
    config.objective.reject(
        "it compares the model with a reference model. Name that with --reference");
  const Dataset dataset = DataSource(config, placement.stored, builder.host_cores(), job)
                              .open(config.data, Use::kHeldOut, job, observer);
  const RunPlan plan = builder.plan(placement, Work::on(dataset));
  observer.note(formatted("evaluating {}; {}", plan.placement.summary(), plan.describe_passes()));

  DatasetSource source = plan.evaluation_source(dataset);
  ReferenceModel(plan, {ReferenceModel::Need::for_epoch_of(source)}, nullptr, builder)
      .score_with_its_own_engine();
  const std::unique_ptr<EngineCore> engine = builder.start(plan);
  job.enter("during inference");
  Json result = source.evaluate(*engine).value();
  if (objective.has_perplexity) result["perplexity"] = std::exp(result["loss"].get<double>());
  result.update({{"samples", source.objective().sample_count(dataset.total())},
                 {"target_tokens", dataset.total().targets},
                 {"peak_memory_bytes", engine->memory_tracker().peak_device_bytes()}});
  return result;
}

}  // namespace zerotrain
