#pragma once

#include "engine/blocks/engine_context.h"
#include "models/token_batch.h"

namespace zerotrain {

// What the parts of a language model's block are told with each call. It lasts only for that call,
// so a closure for backward must copy what it needs.
struct ForwardContext : EngineContext {
  explicit ForwardContext(const BlockContext& block);

  // Which of the tile's targets this rank's tokens predict.
  Range own_targets() const;

  // The whole tile. Its inputs differ from `batch`'s only if sequence parallelism has split it.
  TokenBatch tile;
  bool is_split;
  Range own_tokens;
  // The tile, with the inputs of this rank's tokens alone. A rank that has none, yet must exchange
  // tokens with others, gets a placeholder, so that its autograd graph has the same collectives as
  // theirs. The placeholder predicts nothing, and no metric counts it.
  TokenBatch batch;
  bool training;  // whether dropout applies
};

}  // namespace zerotrain
