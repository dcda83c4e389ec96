// The plain values with which a block declares its weights.
#pragma once

#include "zerotrain/slice.h"

namespace zerotrain {

// The distribution of newly initialised weights.
struct Initializer {
  double mean = 0;
  double deviation = 0;
  bool uniform = false;  // otherwise normal
};

// How a parameter relates to the parameters of the same name on the other tensor-parallel ranks.
struct Replication {
  // 0 if every rank holds a different part. Otherwise the ranks form this many sets, and the ranks
  // of a set hold the same elements. The parameter has the same size on all ranks.
  int sets = 0;
  int set = 0;
  // Whether this is the one rank of its set that counts the parameter in the gradient norm, and
  // saves it.
  bool primary = true;
  // Whether each rank computes only a partial gradient, so that the set must all-reduce it.
  bool partial_gradient = false;

  bool operator==(const Replication&) const = default;
};

// Describes one weight of a block, as this tensor-parallel rank holds it. It owns no storage.
struct Parameter {
  // Blocks that declare the same name share the parameter.
  std::string name;
  Shape shape;
  // The parameter's elements, in order, as slices of the model's named tensors. Several slices make
  // a fused weight, such as q, k and v for one matmul.
  std::vector<Slice> pieces;
  Initializer initializer;
  Replication replication;
  bool trainable = true;
  bool quantized = false;     // a frozen weight that is kept in 4 bits between its uses
  bool bias_or_norm = false;  // which a run may exclude from weight decay
  bool constant = false;      // saved with the trained weights, but has no gradient or decay
  // For zerotrain's own blocks: backward does not need a zeroed gradient buffer.
  bool overwrites_gradient = false;
  // For zerotrain's own blocks: besides, the matmuls of its gradient can add to a sum elsewhere.
  bool sums_in_matmul = false;
  bool multiplies_in_fp8 = false;  // for zerotrain's own blocks
  // For zerotrain's own blocks: each expert-parallel rank holds other experts of it.
  bool expert_parallel = false;

  // A parameter that is one entire named tensor.
  static Parameter whole(const std::string& name, const Shape& shape,
                         Initializer initializer = {}) {
    return {name, shape, {Slice::whole(name, shape)}, initializer};
  }

  int64_t size() const { return element_count(shape); }
};

}  // namespace zerotrain
