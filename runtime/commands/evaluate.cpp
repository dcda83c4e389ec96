#include <cmath>

#include "runtime/commands/commands.h"
#include "runtime/run/data_source.h"
#include "runtime/run/reference.h"

namespace zerotrain {

Json evaluate(const RunConfig& config, Job& job, Observer& observer) {
  config.data.require();
  const Assembly assembly(config, job, observer);
  const Placement placement = assembly.place(Purpose::kInference);
  if (placement.preference && placement.preference->needs_reference() && !config.reference.given())
    config.objective.reject("it measures gains over another model. Name that with --reference");
  const Dataset dataset = DataSource(config, placement.stored, assembly.host_cores(), job)
                              .open(config.data, Use::kHeldOut, job, observer);
  const RunPlan plan = assembly.plan(placement, Work::on(dataset));
  observer.note(formatted("evaluating {}; {}", plan.placement.summary(), plan.describe_passes()));

  Scoring scoring(plan, dataset);
  Reference(plan, {Reference::for_all_of(scoring)}, nullptr, assembly).score_with_its_own_engine();
  const std::unique_ptr<EngineCore> engine = assembly.start(plan);
  job.enter("during inference");
  Json result = scoring.evaluate(*engine);
  if (!placement.preference) result["perplexity"] = std::exp(result["loss"].get<double>());
  result.update({{"samples", scoring.samples_in(dataset.total())},
                 {"target_tokens", dataset.total().targets},
                 {"peak_memory_bytes", engine->ledger().peak_device_bytes()}});
  return result;
}

}  // namespace zerotrain
