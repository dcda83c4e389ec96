#pragma once

#include <map>

#include "core/random.h"
#include "models/language_model.h"

namespace zerotrain {

// Fresh weights. An element's value depends on the seed, its tensor's name and its place in the
// whole tensor, so every layout starts from the same model.
class RandomWeights {
 public:
  RandomWeights(const std::vector<TensorSpec>& tensors, uint64_t seed);

  void read(const Slice& slice, DType dtype, void* target) const;

 private:
  std::map<std::string, Initializer> initializers_;
  KeyedRandom random_;
};

}  // namespace zerotrain
