#pragma once

#include "data/encoding/dialogue.h"
#include "data/encoding/prompts.h"
#include "generation/generator.h"
#include "runtime/setup/placement.h"

namespace zerotrain {

// Work without any prompts yet, within the sizes that the flags ask for.
GenerationWork generation_work_of(const RunConfig& config, const SamplingOptions& sampling);

// Turns a model's prompts into requests, and knows where their answers end.
class Prompter {
 public:
  Prompter(const Placement& placement, GenerationSettings settings);

  const GenerationSettings& settings() const { return settings_; }

  // Prompts that are ids need no tokenizer, and their answers then have no text.
  bool has_tokenizer() const { return tokenizer_ != nullptr; }
  // Throws InputError without one.
  const Tokenizer& tokenizer() const;

  // Call this before any chat is answered, so that its answer stops where the template ends a turn.
  Dialogue begin_dialogue(const ChatTemplateOptions& chat_template);

  // Throws InputError for a prompt that the model, or --cache-tokens, can never take.
  Request request_for(TokenIds prompt, bool is_chat) const;
  void warn_if_past_context(int64_t prompt_tokens, Log& log) const;

  GenerationWork empty_work() const { return empty_work_; }
  // Adds the prompts of a dataset to `work`, and prepares for any chats among them.
  void add_prompts(GenerationWork& work, const Dataset& prompts,
                   const ChatTemplateOptions& chat_template, Log& log);

  // The options lack their place among the ranks, and their bounds. They refer to the tokenizer.
  GeneratorOptions generator_options() const;

 private:
  GenerationSettings settings_;
  Architecture model_;
  GenerationWork empty_work_;
  std::optional<std::string> system_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::string why_no_tokenizer_;
  StopConditions stops_;
  StopConditions stops_of_chats_;
};

}  // namespace zerotrain
