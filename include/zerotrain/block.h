// A model is a list of blocks, such as its embedding, layers and head. The engine runs them in
// order.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "zerotrain/parameter.h"

namespace zerotrain {

using Tensors = std::vector<at::Tensor>;

class Block;
struct BatchDetails;
struct BlockContext;
struct EngineContext;

// The state that blocks keep between calls while generating, such as a KV cache.
using BlockCache = std::map<const Block*, Tensors>;

// One rank's micro-batch. It may hold no samples at all.
struct Batch {
  Tensors inputs;   // the first block's inputs
  Tensors targets;  // for the last block's loss
  std::vector<int64_t> sequence_lengths;
  std::shared_ptr<BlockCache> cache;
  uint64_t key = 0;  // identifies the sequences, to seed dropout in zerotrain's own blocks
  // If set, a language model returns this function of its targets' log-probabilities, instead of
  // their cross-entropy loss.
  std::function<at::Tensor(const at::Tensor& log_probabilities, const BlockContext&)> objective;
  std::shared_ptr<const BatchDetails> details;  // opaque; for zerotrain's own objectives
};

// The context that a block gets with each call.
struct BlockContext {
  const Batch& batch;
  bool training = false;  // as a module's train() and eval(); false under --no-dropout
  std::shared_ptr<const EngineContext> engine;  // opaque; for zerotrain's own blocks
};

// Describes a micro-batch to the memory planner, which does not run it.
struct PlannedBatch {
  int64_t tokens = 0;
  int64_t element_bytes = 4;
  bool gpu = false;
  bool recompute_elementwise = false;
  bool long_sums = true;  // whether to count the buffers for precise 16-bit accumulation
  bool recompute_block = false;
  int64_t head_rows = 0;
  bool bf16 = false;

  int64_t bytes_of(int64_t elements_per_token) const {
    return elements_per_token * tokens * element_bytes;
  }
};

// The activation memory that a block's forward and backward need.
struct ActivationBytes {
  int64_t output = 0;
  int64_t kept = 0;     // saved from forward to backward, besides the block's input
  int64_t scratch = 0;  // the peak of temporaries in forward or backward, on top of `kept`
};

// A consecutive part of a model, such as a layer. A block declares its parameters and is handed
// their values for each call, so a model of any size takes no memory until an engine allocates it.
// An engine shares ownership of its blocks, and calls them only from the thread that calls the
// engine.
class Block {
 public:
  virtual ~Block() = default;

  virtual std::span<const Parameter> parameters() const = 0;

  // May be any differentiable code, and may run again in backward for recomputation. `weights`
  // follow the order of `parameters`, and only autograd may keep them. `inputs` are the previous
  // block's outputs, and must not be changed in place. For `Engine::train`, the last block returns
  // one scalar: the sum of its targets' losses.
  virtual Tensors forward(const Tensors& weights, const Tensors& inputs,
                          const BlockContext& context) const = 0;

  // Unsharded initial tensors by name, which override the parameters' initializers. They must be
  // the same on every rank. An engine holds the initial values of one block at a time.
  virtual std::map<std::string, at::Tensor> initial_values(uint64_t /*seed*/) const { return {}; }

  // A block whose `forward` changes its state returns a fresh copy here, for one engine's sole use.
  virtual std::shared_ptr<const Block> copy_for_engine() const { return nullptr; }

  // Estimates the block's activation memory. Only the memory planner uses the estimate.
  virtual ActivationBytes activation_bytes(const PlannedBatch& /*batch*/) const { return {}; }
};

using Model = std::vector<std::shared_ptr<const Block>>;

}  // namespace zerotrain
