// The model of a command that generates. Its weights are loaded only once the prompts have passed
// their checks. All calls are collective unless they are const.
#pragma once

#include "data/encoding/dialogue.h"
#include "generation/dispatch.h"
#include "runtime/config/decide_generation.h"
#include "runtime/setup/data_source.h"
#include "runtime/setup/engine_builder.h"

namespace zerotrain {

// Work without any prompts yet, within the sizes that the flags ask for.
GenerationWork generation_work_of(const RunConfig& config, const SamplingOptions& sampling);

class GeneratingModel {
 public:
  GeneratingModel(const RunConfig& config, Job& job, Observer& observer);

  const Placement& placement() const { return placement_; }
  const GenerationSettings& settings() const { return settings_; }
  DataSource& data() { return data_; }
  int64_t peak_memory_bytes() const { return engine_->memory_tracker().peak_device_bytes(); }

  // Prompts that are ids need no tokenizer, and their answers then have no text.
  bool has_tokenizer() const { return tokenizer_.has_value(); }
  // Throws InputError without one.
  const Tokenizer& tokenizer() const;

  // Call this before any chat is answered, so that its answer stops where the template ends a turn.
  Dialogue begin_dialogue();

  GenerationWork empty_work() const {
    return generation_work_of(placement_.config, settings_.sampling);
  }
  // Throws InputError for a prompt that the model, or --cache-tokens, can never take.
  Request request_for(TokenIds prompt, bool is_chat) const;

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
  GenerationSettings settings_;
  DataSource data_;
  std::optional<Tokenizer> tokenizer_;
  std::string why_no_tokenizer_;
  StopConditions stops_;
  StopConditions stops_of_chats_;
  std::unique_ptr<EngineCore> engine_;
  std::optional<Generator> generator_;
};

}  // namespace zerotrain
