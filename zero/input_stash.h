#pragma once

#include "device/memory_tracker.h"

namespace zerotrain {

// Offloads each block's inputs to the host, from forward until backward recomputes the block. Only
// inputs that require a gradient are offloaded; the others are small or shared between blocks.
class InputStash {
 public:
  InputStash(MemoryTracker& memory_tracker, size_t blocks)
      : memory_tracker_(memory_tracker),
        stream_(memory_tracker.device().stream(Lane::kDirectCopy)),
        blocks_(blocks) {}

  // Starts the copy to the host, and takes the offloaded tensors out of each tile's inputs.
  void put(int block, std::vector<Tensors>& tiles);
  // Starts the copy back to the device, and puts the tensors back among the tiles' inputs. Returns
  // the buffers that work on those tensors must declare; none if nothing was offloaded.
  Buffers take(int block, std::vector<Tensors>& tiles);

 private:
  struct Stashed {
    size_t tile = 0;
    size_t place = 0;
    Buffer elements;
    Shape shape;
  };
  struct OfBlock {
    std::map<DType, Buffer> host_buffers;  // each grows to fit the largest pass so far
    std::vector<Stashed> stashed;
    Buffers leaving;  // device tensors whose copy to the host may still be running
  };

  void reserve_host_buffers(OfBlock& block, const std::vector<Tensors>& tiles);
  void finish_leaving(int block);
  Buffer as_computed(const at::Tensor& tensor) const;

  MemoryTracker& memory_tracker_;
  Stream& stream_;
  std::vector<OfBlock> blocks_;
};

}  // namespace zerotrain
