#pragma once

#include "zerotrain/block.h"

namespace zerotrain {

// One of the model's named tensors, with its full shape however it is sharded.
struct TensorSpec {
  std::string name;
  Shape shape;
  Initializer initializer;
  bool trainable = true;
};

// Lists each of the model's tensors once, in the order of first use.
std::vector<TensorSpec> tensors_of(const Model& model);

}  // namespace zerotrain
