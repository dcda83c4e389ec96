#pragma once

#include "device/memory_tracker.h"

namespace zerotrain {

// Keeps blocks' inputs on the host from forward until they are recomputed from. Only inputs that
// take a gradient go there; the others are small or shared between blocks.
class InputStash {
 public:
  InputStash(MemoryTracker& memory_tracker, size_t blocks)
      : memory_tracker_(memory_tracker),
        stream_(memory_tracker.device().stream(Lane::kDirectCopy)),
        blocks_(blocks) {}

  // Starts the copy, and takes those tensors out of the inputs of each tile.
  void put(int block, std::vector<Tensors>& tiles);
  // Starts the way back, and puts tensors in their places. Returns the buffers that work on them
  // must declare; none if nothing was put.
  Buffers take(int block, std::vector<Tensors>& tiles);

 private:
  struct Stashed {
    size_t tile = 0;
    size_t place = 0;
    Buffer elements;
    Shape shape;
  };
  struct OfBlock {
    std::map<DType, Buffer> rooms;  // each grows to the largest pass so far
    std::vector<Stashed> stashed;
    Buffers leaving;  // on the device
  };

  void make_room(OfBlock& block, const std::vector<Tensors>& tiles);
  void finish_leaving(int block);
  Buffer as_computed(const at::Tensor& tensor) const;

  MemoryTracker& memory_tracker_;
  Stream& stream_;
  std::vector<OfBlock> blocks_;
};

}  // namespace zerotrain
