#include "checkpoint/export/merge.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include <cmath>

#include "checkpoint/pretrained/nf4_values.h"
#include "kernels/matmul.h"
#include "zero/rounding.h"

namespace zerotrain {
namespace {

// Rounding errors are independent, so their part along any one direction, such as the loss's
// gradient, is their root mean square. The change's part along the gradient is taken to be at least
// a twentieth of its norm, and a twentieth of that may be lost.
constexpr double kMostErrorOverChange = 0.05 * 0.05;

at::Tensor read_fp32(const SliceSource& source, const Slice& slice) {
  at::Tensor values = at::empty({slice.size()}, at::kFloat);
  source(slice, DType::kFp32, values.data_ptr());
  return values;
}

// An adapter's tensors for one tensor of the base. Those that the adapter lacks are null.
struct Changes {
  Changes(const Adapter& adapter, const std::string& tensor)
      : module(tensor.substr(0, tensor.rfind(".weight"))),
        whole(adapter.store.find(tensor)),
        down(adapter.store.find(formatted("{}{}", module, kLoraDown))),
        up(adapter.store.find(formatted("{}{}", module, kLoraUp))),
        rows(adapter.store.find(formatted("{}{}", module, kTokenRows))) {}

  bool any() const { return whole != nullptr || down != nullptr || rows != nullptr; }

  std::string module;
  const StoredSlice* whole;
  const StoredSlice* down;
  const StoredSlice* up;
  const StoredSlice* rows;
};

void change_rows(const at::Tensor& weight, Range rows, const Shape& shape, const Changes& changes,
                 const Adapter& adapter, WeightLayout layout) {
  const auto matrix = [&](const StoredSlice* any) {
    const Slice& part = any->slice;
    return read_fp32(adapter.store.source(), Slice::whole(part.tensor, part.shape))
        .view(part.shape);
  };
  if (changes.rows != nullptr) {
    const at::Tensor trained = matrix(changes.rows);
    const std::vector<int64_t>& ids = adapter.options.token_rows.at(changes.module);
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      if (ids[i] >= rows.begin && ids[i] < rows.end) weight[ids[i] - rows.begin].copy_(trained[i]);
    }
    return;
  }
  // An ordinary matrix is treated as the tensor of a single expert.
  const int64_t experts = shape.size() == 3 ? shape[0] : 1;
  const int64_t height = shape[shape.size() - 2];
  const at::Tensor downs = matrix(changes.down).unflatten(0, {experts, -1});
  const at::Tensor ups = matrix(changes.up).unflatten(1, {-1, experts});
  for (int64_t expert = rows.begin / height; expert * height < rows.end; ++expert) {
    const at::Tensor down = downs[expert] * adapter.options.scale_of(changes.module);
    const at::Tensor up = ups.select(2, expert);
    const auto [left, right] =
        layout == WeightLayout::kOutIn ? std::pair(up, down) : std::pair(down.t(), up.t());
    const Range own = rows.intersect({expert * height, (expert + 1) * height});
    add_matmul(weight.narrow(0, own.begin - rows.begin, own.size()),
               left.narrow(0, own.begin - expert * height, own.size()), right);
  }
}

// The base as the adapter saw it in training.
SliceSource base_of(const StoredModel& model) {
  const Adapter& adapter = model.adapter.value();
  const TensorStore& plain = model.weights.value().store;
  if (!adapter.trained_on.nf4) return plain.source();
  const Model blocks =
      build_language_model(model.architecture, {}, {.lora = adapter.options, .quantize = true});
  return std::bind_front(&TensorStore::read, with_nf4_values(plain, tensors_in_nf4(blocks)));
}

// Whether the tensors that are not frozen keep the adapter's change in the types that they have.
bool keeps_change(const ModelDescription& description, const StoredModel& model) {
  constexpr int64_t kChunk = int64_t{1} << 19;
  const auto squared = [](const at::Tensor& x) { return x.square().sum().item<double>(); };
  const SliceSource base = base_of(model);
  const SliceSource merged = merged_weights(model);
  double change = 0;
  double error = 0;
  int64_t count = 0;
  for (const ExportedTensor& tensor : description.tensors) {
    if (tensor.frozen) continue;
    const Slice whole = Slice::whole(tensor.name, tensor.shape);
    for (int64_t first = 0; first < whole.size(); first += kChunk) {
      const Slice chunk = whole.subslice({first, std::min(first + kChunk, whole.size())});
      const at::Tensor exact = read_fp32(merged, chunk);
      const at::Tensor rounded = at::empty({chunk.size()}, scalar_type(tensor.dtype));
      convert_weights(chunk, exact.data_ptr(), DType::kFp32, rounded.data_ptr(), tensor.dtype);
      change += squared(exact - read_fp32(base, chunk));
      error += squared(exact - rounded);
    }
    count += whole.size();
  }
  return change == 0 ||
         std::sqrt(error / static_cast<double>(count) / change) <= kMostErrorOverChange;
}

}  // namespace

SliceSource merged_weights(const StoredModel& model) {
  return [base = base_of(model), &adapter = model.adapter.value(),
          &architecture = model.architecture](const Slice& slice, DType dtype, void* target) {
    const Changes changes(adapter, slice.tensor);
    if (!changes.any()) return base(slice, dtype, target);
    if (changes.whole != nullptr) return adapter.store.read(slice, dtype, target);
    const int64_t columns = slice.shape.back();
    const Range rows{slice.range.begin / columns, ceil_div(slice.range.end, columns)};
    const at::Tensor weight =
        read_fp32(base, Slice::whole(slice.tensor, slice.shape).subslice(rows.scaled(columns)))
            .view({rows.size(), columns});
    change_rows(weight, rows, slice.shape, changes, adapter,
                is_expert_tensor(slice.tensor) ? architecture.expert_tensors().value().layout
                                               : architecture.weight_layout);
    convert_weights(slice, weight.data_ptr<float>() + slice.range.begin % columns, DType::kFp32,
                    target, dtype);
  };
}

void choose_merged_precision(ModelDescription& merged, const StoredModel& model, Log& log) {
  for (ExportedTensor& tensor : merged.tensors)
    tensor.frozen = !Changes(model.adapter.value(), tensor.name).any();
  if (keeps_change(merged, model)) return;
  merged.keep_precision(DType::kFp32);
  log.note(
      "the adapter's change is too small to survive rounding to 16 bits, so the weights that it "
      "changes are stored in fp32, and the model loads in fp32. --dtype overrides this");
}

}  // namespace zerotrain
