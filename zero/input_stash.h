#pragma once

#include "device/ledger.h"

namespace zerotrain {

// Keeps blocks' inputs on the host from forward until they are recomputed from. Only inputs that
// take a gradient go there; the others are small or shared between blocks.
class InputStash {
 public:
  InputStash(Ledger& ledger, size_t blocks) : ledger_(ledger), blocks_(blocks) {}

  // Starts the copy, and takes those tensors out of `inputs`.
  void put(int block, Tensors& inputs);
  // Starts the way back, and puts tensors in their places. Returns the buffers that work on them
  // must declare; none if nothing was put.
  Buffers take(int block, Tensors& inputs);

 private:
  struct Stashed {
    Buffer room;  // grows to the largest input so far
    Buffer elements;
    Buffer leaving;  // on the device
    Shape shape;
  };

  void finish_leaving(int block);
  Buffer as_computed(const at::Tensor& tensor) const;

  Ledger& ledger_;
  std::vector<std::map<size_t, Stashed>> blocks_;  // by the input's place
};

}  // namespace zerotrain
