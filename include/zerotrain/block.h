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
class Communicator;
struct BlockContext;
struct Kernels;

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
};

struct BlockContext {
  const Batch& batch;
  bool training = false;  // as a module's train() and eval(); false under --no-dropout
  // The rest is for zerotrain's own blocks.
  const Kernels& kernels;
  Communicator& tensor_group;
  // What backward will multiply the loss by: the loss scale over the step's count of targets.
  double loss_weight = 1;
  // Whether backward should compute cheap elementwise results again, instead of keeping them.
  bool recompute_elementwise = false;
  uint64_t dropout_key = 0;      // of the seed and the step
  bool recompute_block = false;  // forward runs again in backward
  bool running_again = false;    // and this is that run, whose outputs' values are not read
  int64_t head_rows = 0;         // that have logits at once; 0 leaves it to the head
  std::shared_ptr<Tensors> sequence_starts;  // on the device, once a layer has sent them
  bool learns = false;                       // backward follows, with or without dropout
  at::Tensor tallies;  // fp64 counts for the step's metrics, if this rank keeps them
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
