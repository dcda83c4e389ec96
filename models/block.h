// A model is a list of blocks, and the engine walks it.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "core/aten.h"
#include "models/parameter.h"

namespace zerotrain {

class Block;
class Communicator;
struct Kernels;

// What blocks keep from one call to the next while generating, such as keys and values.
using BlockCache = std::map<const Block*, Tensors>;

// One rank's micro-batch. It may hold no samples at all.
struct Batch {
  Tensors inputs;   // of the first block
  Tensors targets;  // for the last
  std::vector<int64_t> sequence_lengths;
  std::shared_ptr<BlockCache> cache;
};

struct BlockContext {
  const Batch& batch;
  const Kernels& kernels;
  Communicator& tensor_group;
  // What backward will multiply the loss by: the loss scale over the step's count of targets.
  double loss_weight = 1;
};

// A stretch of a model. It declares its parameters and is handed their values for each call, so a
// model of any size costs nothing until an engine places it.
class Block {
 public:
  virtual ~Block() = default;

  virtual std::span<const Parameter> parameters() const = 0;

  // Any differentiable code. `weights` follow the order of `parameters`, and must not be kept,
  // other than by autograd. The last block returns one scalar: the sum of its targets' losses.
  virtual Tensors forward(const Tensors& weights, const Tensors& inputs,
                          const BlockContext& context) const = 0;
};

using Model = std::vector<std::shared_ptr<const Block>>;

}  // namespace zerotrain
