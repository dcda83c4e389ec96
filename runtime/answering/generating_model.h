// The model of a command that generates. Its weights are loaded only once the prompts have passed
// their checks. All calls are collective unless they are const.
#pragma once

#include "generation/dispatch.h"
#include "runtime/config/decide_generation.h"
#include "runtime/setup/data_source.h"
#include "runtime/setup/engine_builder.h"
#include "runtime/setup/prompter.h"

namespace zerotrain {

class GeneratingModel {
 public:
  GeneratingModel(const RunConfig& config, Job& job, Observer& observer);

  const Placement& placement() const { return placement_; }
  Prompter& prompter() { return prompter_; }
  const Prompter& prompter() const { return prompter_; }
  DataSource& data() { return data_; }
  int64_t peak_memory_bytes() const { return engine_->memory_tracker().peak_device_bytes(); }

  Dialogue begin_dialogue() { return prompter_.begin_dialogue(data_.options.for_chat_template()); }

  // Loads the weights if need be, and makes a new generator for the work. Throws CapacityError.
  void prepare(const GenerationWork& work, bool streams_text);
  int64_t cache_tokens() const { return generator_->options().bounds.cache_tokens; }
  void answer(const RequestSource& source, const AnswerSink& sink);
  // For one request, which every rank has.
  std::vector<GeneratedAnswer> answer(const Request& request);

 private:
  Observer& observer_;
  EngineBuilder builder_;
  Placement placement_;
  Prompter prompter_;
  DataSource data_;
  std::unique_ptr<EngineCore> engine_;
  std::optional<Generator> generator_;
};

}  // namespace zerotrain
