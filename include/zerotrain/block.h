// A model is a list of blocks, and the engine walks it.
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
struct BlockContext;
struct EngineContext;

// What blocks keep from one call to the next while generating, such as keys and values.
using BlockCache = std::map<const Block*, Tensors>;

// One rank's micro-batch. It may hold no samples at all.
struct Batch {
  Tensors inputs;   // of the first block
  Tensors targets;  // for the last
  std::vector<int64_t> sequence_lengths;
  std::shared_ptr<BlockCache> cache;
  uint64_t key = 0;  // stands for its sequences, where zerotrain's own blocks draw at random
  // What a language model returns for its targets' log-probabilities, in place of their loss.
  std::function<at::Tensor(const at::Tensor& log_probabilities, const BlockContext&)> objective;
  int64_t cached_tokens = 0;  // how many earlier tokens of the sequence `cache` holds
};

// What a block is told with each call.
struct BlockContext {
  const Batch& batch;
  bool training = false;  // as a module's train() and eval(); false under --no-dropout
  std::shared_ptr<const EngineContext> engine;  // opaque; for zerotrain's own blocks
};

// A micro-batch that has not been run, for planning.
struct PlannedBatch {
  int64_t tokens = 0;
  int64_t element_bytes = 4;
  bool gpu = false;
  bool recompute_elementwise = false;
  bool long_sums = true;  // whether to count what keeps a long sum in 16 bits exact
  bool recompute_block = false;
  int64_t head_rows = 0;

  int64_t bytes_of(int64_t features) const { return features * tokens * element_bytes; }
};

// What a block's forward and backward take.
struct ActivationBytes {
  int64_t output = 0;
  int64_t kept = 0;     // from its forward to its backward, besides its input
  int64_t scratch = 0;  // the most that either takes for a moment, on top of that
};

// A stretch of a model. It declares its parameters and is handed their values for each call, so a
// model of any size costs nothing until an engine places it. An engine shares ownership of its
// blocks, and calls them from its own calling thread only.
class Block {
 public:
  virtual ~Block() = default;

  virtual std::span<const Parameter> parameters() const = 0;

  // Any differentiable code, which may run again in backward. `weights` follow the order of
  // `parameters`, and must not be kept, other than by autograd. `inputs` are the block before's
  // outputs, and must not be changed in place. For `Engine::train`, the last block returns one
  // scalar: the sum of its targets' losses.
  virtual Tensors forward(const Tensors& weights, const Tensors& inputs,
                          const BlockContext& context) const = 0;

  // Whole tensors to start from, by name, in place of the parameters' initializers. They must be
  // the same on every rank. An engine holds those of one block at a time.
  virtual std::map<std::string, at::Tensor> initial_values(uint64_t /*seed*/) const { return {}; }

  // A block that `forward` changes returns a fresh copy, which one engine then has to itself.
  virtual std::shared_ptr<const Block> copy_for_engine() const { return nullptr; }

  // For the planner only.
  virtual ActivationBytes activation_bytes(const PlannedBatch& /*batch*/) const { return {}; }
};

using Model = std::vector<std::shared_ptr<const Block>>;

}  // namespace zerotrain
