// The model that is being trained answers prompts, on the weights that it has at that moment.
#pragma once

#include "generation/generator.h"
#include "generation/settings.h"
#include "objectives/batch_source.h"
#include "zerotrain/reward.h"

namespace zerotrain {

// The engine, the architecture and the generator's tokenizer must outlive it.
class Rollouts {
 public:
  struct Options {
    GenerationSettings settings;
    GeneratorOptions generator;
    // Held-out prompts get the same random draws at every step, so that their metrics are less
    // noisy.
    bool draws_anew = true;
  };

  Rollouts(EngineCore& engine, const Architecture& model, Options options)
      : engine_(engine), model_(model), options_(std::move(options)) {}

  // Every rank gets all the answers. Collective.
  std::vector<AnsweredPrompt> answer(const Dataset& dataset,
                                     std::span<const int64_t> prompts) const;

  bool is_on_first_rank() const { return engine_.job().rank() == 0; }

 private:
  EngineCore& engine_;
  const Architecture& model_;
  Options options_;
};

// A step without passes yet: its sizes, the answers' metrics, and perhaps their lines.
StepBatch describe_answers(std::span<const AnsweredPrompt> prompts, bool with_lines);

}  // namespace zerotrain
