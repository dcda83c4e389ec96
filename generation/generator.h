// Answers many prompts at once, with continuous batching and a paged cache.
#pragma once

#include "generation/pipeline.h"
#include "models/spec/architecture.h"

namespace zerotrain {

struct StopConditions {
  TokenIds ids;
  std::vector<std::string> texts;  // they need a tokenizer, and are left out of an answer's text
};

struct GeneratorOptions {
  PipelinePosition position;
  Range blocks;  // this stage's, among the engine's
  GenerationBounds bounds;
  SamplingOptions sampling;
  StopConditions stops;
  StopConditions stops_of_chats;
  const Tokenizer* tokenizer = nullptr;  // without one, answers have no text
  bool hides_special_tokens = false;     // from the text
  // If set, it gets the text as it comes. It suits only one answer at a time.
  std::function<void(std::string_view)> on_text;
};

struct GeneratedAnswer : Completion {
  int64_t request = 0;  // its number
  int64_t index = 0;    // among the request's answers
  std::string text;     // without the stop token; it may end inside a UTF-8 character
};

// How many of the `wanted` tokens the model's positions allow after the prompt. Throws InputError
// for a prompt that the model cannot take.
int64_t new_token_limit(std::span<const int32_t> prompt, int64_t wanted, const Architecture& model);

// One rank's part of one pipeline. It borrows an engine, whose weights must not change meanwhile.
// Construction is collective, and all ranks of a pipeline must make the same calls.
class Generator {
 public:
  Generator(EngineCore& engine, const Architecture& model, GeneratorOptions options);

  const GeneratorOptions& options() const { return options_; }

  void add(Request request) { scheduler_.add(std::move(request)); }
  // Runs a few passes, and returns the answers that they have finished.
  std::vector<GeneratedAnswer> advance();

 private:
  std::optional<GeneratedAnswer> append(const GenerationPipeline::Token& token);

  GeneratorOptions options_;
  bool reads_every_tick_;
  Scheduler scheduler_;
  GenerationPipeline pipeline_;
};

}  // namespace zerotrain
