// Runs scheduled passes through the stages, in lockstep. In each tick every stage computes a
// different pass, and hands its activations to the next. The last stage samples, and gives its
// tokens to all. The host waits for none of this until it reads the tokens.
#pragma once

#include "engine/engine_core.h"
#include "generation/cache.h"

namespace zerotrain {

struct PipelineOptions {
  PipelinePosition position;
  Range blocks;  // this stage's, among the engine's
  GenerationBounds bounds;
  SamplingOptions sampling;
  int64_t vocabulary = 0;
  int64_t most_unread_ticks = 1;
};

// Construction and `tick` are collective among the ranks of all pipelines, and of this one.
class GenerationPipeline {
 public:
  GenerationPipeline(EngineCore& engine, const PipelineOptions& options);

  // Whether no pass is under way.
  bool is_idle() const;
  void tick(ScheduledPass pass);

  struct Token {
    std::shared_ptr<GrowingSequence> sequence;
    int32_t id;
    float logprob;
  };
  // Waits for the tokens that were sampled since the last call.
  std::vector<Token> read();

 private:
  struct Flight;  // a pass on its way through the stages

  // A tensor that the blocks pass on. Its shape has a 0 for the tokens.
  struct Passed {
    Shape shape;
    at::ScalarType type = at::kFloat;
  };
  using PassedTensors = std::vector<std::optional<Passed>>;

  void learn_what_stages_pass_on();
  Tensors forward(const Flight& flight, Tensors inputs);
  void compute(const Flight& flight);
  void pass_on_activations();
  void deliver_tokens(const Flight& flight);
  Buffer results_of(const Flight& flight) const;

  EngineCore& engine_;
  PipelineOptions options_;
  Communicator stages_;
  HeldBlocks blocks_;
  GenerationCache cache_;
  PassedTensors inputs_;
  PassedTensors outputs_;
  Buffer received_;
  Buffer sent_;
  Buffer latest_tokens_;  // by slot
  Buffer results_;        // as `sample` returns them, for the unread tokens
  Buffer results_on_host_;
  std::vector<std::shared_ptr<GrowingSequence>> unread_;
  std::deque<std::shared_ptr<Flight>> flights_;  // by stage; null where a stage is idle
};

}  // namespace zerotrain
