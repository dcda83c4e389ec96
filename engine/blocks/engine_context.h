#pragma once

#include "comm/mesh.h"
#include "engine/blocks/cached_pass.h"
#include "kernels/ops.h"
#include "zerotrain/block.h"

namespace zerotrain {

// What an engine tells zerotrain's own blocks about a tile, through BlockContext::engine.
struct EngineContext {
  const Kernels& kernels;
  Mesh& mesh;
  // The factor that backward will apply to the loss: the loss scale over the loss denominator.
  double loss_weight = 1;
  uint64_t dropout_key = 0;  // derived from the seed and the step
  int64_t head_rows = 0;     // how many tokens have logits at once; 0 leaves that to the head

  bool has_backward = false;           // false in evaluation and inference
  bool recompute_elementwise = false;  // backward recomputes cheap elementwise results
  bool recompute_block = false;        // backward runs the block's forward a second time
  bool is_recomputing = false;         // this is that second run; nobody reads its outputs' values

  // The batch as the engine was given it, so that a block can read it without waiting for a GPU.
  Batch given;
  // The first layer uploads the tile's sequence offsets to the GPU, and later layers reuse them.
  std::shared_ptr<Tensors> uploaded_offsets = std::make_shared<Tensors>();
  // The step's fp64 metric accumulators. Undefined on a rank that keeps none.
  at::Tensor accumulators;
  const CachedPass* cached = nullptr;  // in generation only
};

// The tiles of one pass, which walks the blocks once. There is at least one, and a tile may be
// empty.
using Pass = std::vector<Batch>;

}  // namespace zerotrain
