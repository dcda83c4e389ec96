// What a block declares of its weights. Plain values.
#pragma once

#include "zerotrain/slice.h"

namespace zerotrain {

// The distribution of fresh weights.
struct Initializer {
  double mean = 0;
  double deviation = 0;
  bool uniform = false;  // otherwise normal
};

// How a parameter relates to its namesakes on the other tensor-parallel ranks.
struct Replication {
  // 0: every rank holds a different part. Otherwise the ranks fall into this many sets, and those
  // of a set hold the same elements; the size is the same on all.
  int sets = 0;
  int set = 0;
  // The one rank of its set that counts it in the norm, and saves it.
  bool primary = true;
  // Whether each rank computes only a term of the gradient, so that the set must sum them.
  bool partial_gradient = false;

  bool operator==(const Replication&) const = default;
};

// One weight of a block, as this tensor-parallel rank holds it. It describes; it owns no storage.
struct Parameter {
  // Blocks that declare the same name share the parameter.
  std::string name;
  Shape shape;
  // Its elements, in order, as parts of the model's named tensors. Several pieces make a fused
  // weight, such as q, k and v for one GEMM.
  std::vector<Slice> pieces;
  Initializer initializer;
  Replication replication;
  bool trainable = true;
  bool quantized = false;     // a frozen weight that is kept in 4 bits between its uses
  bool bias_or_norm = false;  // which some optimizers spare from weight decay
  bool constant = false;      // it is saved with what trains, has no gradient and never decays
  bool overwrites_gradient =
      false;  // for zerotrain's own blocks: backward need not start from zeros

  // A whole tensor.
  static Parameter whole(const std::string& name, const Shape& shape,
                         Initializer initializer = {}) {
    return {name, shape, {Slice::whole(name, shape)}, initializer};
  }

  int64_t size() const { return element_count(shape); }
};

}  // namespace zerotrain
