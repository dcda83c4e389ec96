#pragma once

#include "engine/blocks/engine_context.h"
#include "models/token_batch.h"

namespace zerotrain {

// What the parts of a language model's block are told with each call. It lasts only for that call,
// so a closure for backward must copy what it needs.
struct ForwardContext : EngineContext {
  explicit ForwardContext(const BlockContext& block)
      : EngineContext(*block.engine),
        batch(TokenBatch::from(block.batch)),
        training(block.training) {
    batch.sequences.uploaded = uploaded_offsets;
  }

  TokenBatch batch;
  bool training;  // whether dropout applies
};

}  // namespace zerotrain
