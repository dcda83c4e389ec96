#include "checkpoint/pretrained/nf4_values.h"

#include "core/error.h"
#include "core/slice.h"
#include "kernels/nf4.h"

namespace zerotrain {

std::set<std::string> tensors_in_nf4(const Model& model) {
  std::set<std::string> names;
  for (const auto& block : model) {
    for (const Parameter& parameter : block->parameters()) {
      if (!parameter.quantized) continue;
      for (const Slice& piece : parameter.pieces) names.insert(piece.tensor);
    }
  }
  return names;
}

std::set<std::string> tensors_in_nf4(const std::vector<ExportedTensor>& tensors) {
  std::set<std::string> names;
  for (const ExportedTensor& tensor : tensors) {
    if (tensor.nf4) names.insert(tensor.name);
  }
  return names;
}

TensorStore with_nf4_values(const TensorStore& plain, const std::set<std::string>& tensors) {
  const auto source = std::make_shared<const TensorStore>(plain);
  TensorStore store = plain;
  for (const std::string& name : tensors) {
    const StoredSlice* stored = plain.find(name);
    if (stored == nullptr) throw InputError("the model has no tensor {}", name);
    const Slice whole = Slice::whole(name, stored->slice.shape);
    const auto expand = [source, whole](Range elements, void* target) {
      const Range blocks{elements.begin / kNf4Block * kNf4Block,
                         std::min(round_up(elements.end, kNf4Block), whole.size())};
      std::vector<float> values(blocks.size());
      source->read(whole.subslice(blocks), DType::kFp32, values.data());
      round_to_nf4(values);
      std::copy_n(&values[elements.begin - blocks.begin], elements.size(),
                  static_cast<float*>(target));
    };
    store.replace({.slice = whole, .dtype = DType::kFp32, .file = stored->file, .expand = expand});
  }
  return store;
}

}  // namespace zerotrain
