#pragma once

#include "engine/engine_core.h"
#include "generation/sampler.h"
#include "models/spec/architecture.h"
#include "text/tokenizer/tokenizer.h"

namespace zerotrain {

struct StopConditions {
  TokenIds ids;
  std::string marker;  // an end-of-turn tag of several tokens; it is left out of the text
};

// How many of the `wanted` tokens the model's positions allow after the prompt. Throws InputError
// for a prompt that the model cannot take.
int64_t new_token_limit(const TokenIds& prompt, int64_t wanted, const Architecture& model,
                        Log& log);

// Generates one sequence at a time with an engine that it borrows. The first tensor-parallel group
// computes, and the other ranks only provide their shards of the weights. The engine, the model and
// the tokenizer must outlive it.
class Generator {
 public:
  Generator(EngineCore& engine, const Architecture& model, const Tokenizer& tokenizer,
            const SamplingOptions& sampling, StopConditions stops, Observer& observer);

  struct Continuation {
    TokenIds ids;  // including the stop token
    std::string text;
    bool ended = false;  // otherwise it reached the limit
  };
  // `limit` comes from `new_token_limit`. The observer gets the text as it comes. Collective.
  Continuation continue_from(const TokenIds& prompt, int64_t limit);

 private:
  EngineCore& engine_;
  const Architecture& model_;
  const Tokenizer& tokenizer_;
  Sampler sampler_;
  StopConditions stops_;
  Observer& observer_;
};

}  // namespace zerotrain
