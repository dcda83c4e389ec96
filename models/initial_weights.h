#pragma once

#include <map>

#include "core/random.h"
#include "models/language_model.h"

namespace zerotrain {

// Fresh weights: a block's own initial values, or else random ones. An element's value depends on
// the seed, its tensor's name and its index in the unsharded tensor, so every layout starts from
// the same model.
class InitialWeights {
 public:
  InitialWeights(const Model& model, uint64_t seed);

  void read(const Slice& slice, DType dtype, void* target);

 private:
  struct Origin {
    std::shared_ptr<const Block> block;
    Initializer initializer;
  };

  std::map<std::string, Origin> origins_;
  uint64_t seed_;
  const Block* last_block_ = nullptr;
  std::map<std::string, at::Tensor> values_of_last_block_;
};

}  // namespace zerotrain
