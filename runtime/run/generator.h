// Text from a model, a token at a time.
#pragma once

#include "data/tokenizer/tokenizer.h"
#include "runtime/run/assembly.h"

namespace zerotrain {

// The first tensor-parallel group computes. The other ranks only lend their shards of the weights.
// The constructor and `continue_from` are collective.
class Generator {
 public:
  Generator(const RunConfig& config, Job& job, Observer& observer);

  const StoredModel& model() const { return placement_.stored; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  void stop_also_at(int32_t id) { stops_.push_back(id); }
  // For an end of turn that takes several tokens. It is left out of the text.
  void stop_also_at(std::string marker) { stop_marker_ = std::move(marker); }

  // With room for a prompt of this length. The first prompt does this by itself.
  void load(int64_t prompt_length);

  struct Continuation {
    TokenIds ids;  // with the token that it stopped at
    std::string text;
    bool ended = false;  // otherwise it reached the limit
  };
  // The observer is told of the text as it comes. Throws InputError for a prompt that is too long.
  Continuation continue_from(const TokenIds& prompt, int64_t most_tokens);

  int64_t peak_memory_bytes() const { return engine_->ledger().peak_device_bytes(); }

 private:
  Observer& observer_;
  Assembly assembly_;
  Placement placement_;
  Tokenizer tokenizer_;
  TokenIds stops_;
  std::string stop_marker_;
  std::unique_ptr<EngineCore> engine_;
};

}  // namespace zerotrain
