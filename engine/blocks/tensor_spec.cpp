#include "engine/blocks/tensor_spec.h"

#include <set>

namespace zerotrain {

std::vector<TensorSpec> tensors_of(const Model& model) {
  std::vector<TensorSpec> tensors;
  std::set<std::string> seen;
  for (const auto& block : model) {
    for (const Parameter& parameter : block->parameters()) {
      for (const Slice& slice : parameter.pieces) {
        if (seen.insert(slice.tensor).second) {
          tensors.push_back(
              {slice.tensor, slice.shape, parameter.initializer, parameter.trainable});
        }
      }
    }
  }
  return tensors;
}

}  // namespace zerotrain
