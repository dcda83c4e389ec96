// Answers the prompts of --data. Only on rank 0 is anything called back.
#pragma once

#include "runtime/answering/generating_model.h"

namespace zerotrain {

class PromptJob {
 public:
  // `check` may throw InputError, which makes a record a bad one. Collective.
  PromptJob(const RunConfig& config, GeneratingModel& model, Job& job, Observer& observer,
            const std::function<void(const EncodedPrompt&)>& check = nullptr);

  int64_t prompts() const { return prompts_.size(); }
  // What the answers depend on, as a name and a value for each.
  Json identity() const;

  using Sink = std::function<void(const EncodedPrompt&, const std::vector<GeneratedAnswer>&)>;
  // Answers all but the first `skipped` prompts, which is rank 0's number. Collective.
  void run(int64_t skipped, const Sink& sink);

 private:
  GeneratingModel& model_;
  Observer& observer_;
  bool is_first_rank_;
  Dataset prompts_;
  GenerationWork work_;
};

}  // namespace zerotrain
