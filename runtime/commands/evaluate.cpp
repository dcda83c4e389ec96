#include <cmath>

#include "runtime/commands/commands.h"
#include "runtime/run/assembly.h"
#include "runtime/run/data_source.h"

namespace zerotrain {

Json evaluate(const RunConfig& config, Job& job, Observer& observer) {
  config.data.require();
  const Assembly assembly(config, job, observer);
  const Placement placement = assembly.place(Purpose::kInference);
  const Dataset dataset = DataSource(config, placement.stored, assembly.host_cores(), job)
                              .open(config.data, job, observer);
  const RunPlan plan = assembly.plan(placement, Work::on(dataset));
  observer.note(formatted("evaluating {}; {}", plan.placement.summary(), plan.describe_passes()));

  const std::unique_ptr<EngineCore> engine = assembly.start(plan);
  job.enter("during inference");
  const double loss = mean_loss(*engine, plan, dataset);
  return {{"loss", loss},
          {"perplexity", std::exp(loss)},
          {"samples", dataset.total().sequences},
          {"target_tokens", dataset.total().targets},
          {"peak_memory_bytes", engine->ledger().peak_device_bytes()}};
}

}  // namespace zerotrain
