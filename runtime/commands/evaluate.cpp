#include <cmath>

#include "runtime/commands/commands.h"
#include "runtime/config/engine_config.h"
#include "runtime/config/flags.h"
#include "runtime/run/setup.h"

namespace zerotrain {

Json evaluate(Config config, Job& job, Observer& observer) {
  require_flag(config, "data");
  const Setup setup(config, job, Purpose::kInference, observer);
  config.erase("train_batch_size");  // no step is taken, so it need not fit these ranks
  const int64_t micro_batch = read_batch_shape(config, setup.grid, observer).micro_batch;
  const Dataset dataset = DataSource(config, setup.files, setup.architecture, setup.host_cores, job)
                              .open(config, "data", job, observer);
  observer.note("evaluating " + setup.summary());

  const std::unique_ptr<EngineCore> engine = setup.inference_engine(job, observer);
  const double loss = mean_loss(*engine, dataset, micro_batch);
  return {{"loss", loss},
          {"perplexity", std::exp(loss)},
          {"samples", dataset.total().sequences},
          {"target_tokens", dataset.total().targets},
          {"peak_memory_bytes", engine->ledger().peak_device_bytes()}};
}

}  // namespace zerotrain
