#include "zero/input_stash.h"

#include <ATen/ops/empty.h>

namespace zerotrain {

// Other streams will follow what the compute stream has done with this memory so far.
Buffer InputStash::as_computed(const at::Tensor& tensor) const {
  Buffer buffer(tensor.detach().flatten());
  ledger_.device().compute().submit({"mark"}, {.writes = {buffer}}, [] {});
  return buffer;
}

// Each input stays on the device until its copy is done, so few may be on their way. This thread
// lets it go, so that the allocator's choices do not depend on timing.
void InputStash::finish_leaving(int block) {
  for (auto& [place, stashed] : blocks_[block]) {
    if (stashed.leaving.defined()) std::exchange(stashed.leaving, {}).wait();
  }
}

void InputStash::put(int block, Tensors& inputs) {
  if (block > 0) finish_leaving(block - 1);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined() || !inputs[i].requires_grad()) continue;
    const at::Tensor input = std::move(inputs[i]);
    Stashed& stashed = blocks_[block][i];
    if (!stashed.room.defined() || stashed.room.size() < input.numel() ||
        stashed.room.dtype() != dtype_of(input)) {
      stashed = {};
      stashed.room = ledger_.allocate(
          {Category::kActivations, input.numel(), dtype_of(input), {Memory::kHost}});
    }
    stashed.elements = stashed.room.slice({0, input.numel()});
    stashed.shape = input.sizes().vec();
    stashed.leaving = as_computed(input.contiguous());
    ledger_.device().copy(stashed.elements, stashed.leaving);
  }
}

Buffers InputStash::take(int block, Tensors& inputs) {
  finish_leaving(block);
  Buffers buffers;
  for (auto& [place, stashed] : blocks_[block]) {
    if (!stashed.elements.defined()) continue;
    inputs[place] = at::empty(stashed.shape,
                              stashed.elements.tensor().options().device(ledger_.device().aten()));
    ledger_.device().copy(buffers.emplace_back(as_computed(inputs[place])),
                          std::exchange(stashed.elements, {}));
    inputs[place].requires_grad_();
  }
  return buffers;
}

}  // namespace zerotrain
