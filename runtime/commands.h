// What the commands that run a model do, on one rank. Every rank of the job calls the same one with
// the same config.
#pragma once

#include "comm/job.h"
#include "runtime/config.h"

namespace zerotrain {

// Follows a run. Only rank 0's needs to show anything.
class Observer : public Log {
 public:
  // Once the weights are loaded.
  virtual void training_started(int64_t /*first_step*/, int64_t /*total_steps*/) {}
  // With the step's line of metrics.jsonl.
  virtual void step_done(const Json& /*metrics*/) {}
  virtual void text_generated(std::string_view /*text*/) {}

  // Asked once a step. If any rank says yes, training saves a checkpoint and ends.
  virtual bool stop_requested() { return false; }
};

struct TrainingOutcome {
  bool finished = true;
  Path
      result;  // the model or the adapter, if one was written; or else the checkpoint to go on from
};

TrainingOutcome train(Config config, Job& job, Observer& observer);

// What `train` would need, from the model's config.json alone and in one process. docs/memory.md
// lists the fields.
Json plan(Config config, Log& log);

// What training would see of --data, in one process: counts, lengths, and the first `shown` samples
// in stretches that are trained or not. docs/data.md lists the fields.
Json preview_data(Config config, int64_t shown, Log& log);

// Has `loss`, `perplexity`, `samples` and `target_tokens`.
Json evaluate(Config config, Job& job, Observer& observer);

// Has `text`, `token_ids` and `prompt_token_ids`.
Json generate(Config config, Job& job, Observer& observer);

}  // namespace zerotrain
