#include "zero/input_stash.h"

#include <ATen/ops/empty.h>

namespace zerotrain {
namespace {

bool is_stashed(const at::Tensor& input) { return input.defined() && input.requires_grad(); }

}  // namespace

// Wraps the tensor in a buffer that makes other streams wait for the compute stream's work so far.
Buffer InputStash::as_computed(const at::Tensor& tensor) const {
  Buffer buffer(tensor.detach().flatten());
  memory_tracker_.device().compute().submit({"mark"}, {.writes = {buffer}}, [] {});
  return buffer;
}

// The compute stream reuses an input's memory once it is freed, so that stream must first wait for
// the copy.
void InputStash::finish_leaving(int block) {
  const Buffers leaving = std::exchange(blocks_[block].leaving, {});
  if (!leaving.empty())
    memory_tracker_.device().compute().submit({"mark"}, {.writes = leaving}, [] {});
}

void InputStash::reserve_host_buffers(OfBlock& block, const std::vector<Tensors>& tiles) {
  std::map<DType, int64_t> counts;
  for (const Tensors& inputs : tiles) {
    for (const at::Tensor& input : inputs) {
      if (is_stashed(input)) counts[dtype_of(input)] += input.numel();
    }
  }
  for (const auto& [dtype, count] : counts) {
    Buffer& host_buffer = block.host_buffers[dtype];
    if (host_buffer.defined() && host_buffer.size() >= count) continue;
    if (host_buffer.defined()) std::exchange(host_buffer, {}).wait();
    host_buffer = memory_tracker_.allocate({Category::kActivations, count, dtype, {Memory::kHost}});
  }
}

void InputStash::put(int block, std::vector<Tensors>& tiles) {
  if (block > 0) finish_leaving(block - 1);
  OfBlock& own = blocks_[block];
  own.stashed.clear();
  reserve_host_buffers(own, tiles);
  std::map<DType, int64_t> used;
  for (size_t tile = 0; tile < tiles.size(); ++tile) {
    for (size_t place = 0; place < tiles[tile].size(); ++place) {
      if (!is_stashed(tiles[tile][place])) continue;
      const at::Tensor input = std::move(tiles[tile][place]);
      int64_t& end = used[dtype_of(input)];
      end += input.numel();
      const Buffer elements = own.host_buffers[dtype_of(input)].slice({end - input.numel(), end});
      own.stashed.push_back({tile, place, elements, input.sizes().vec()});
      stream_.copy(elements, own.leaving.emplace_back(as_computed(input.contiguous())));
    }
  }
}

Buffers InputStash::take(int block, std::vector<Tensors>& tiles) {
  finish_leaving(block);
  Buffers buffers;
  for (const auto& [tile, place, elements, shape] : std::exchange(blocks_[block].stashed, {})) {
    at::Tensor& input = tiles[tile][place];
    input = at::empty(shape, elements.tensor().options().device(memory_tracker_.device().aten()));
    stream_.copy(buffers.emplace_back(as_computed(input)), elements);
    input.requires_grad_();
  }
  return buffers;
}

}  // namespace zerotrain
