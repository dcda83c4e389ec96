#include "checkpoint/merge.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include <array>
#include <cmath>

#include "kernels/products.h"

namespace zerotrain {
namespace {

// Of the rounding's norm over the change's, in any tensor.
constexpr double kMostRounding = 0.1;
constexpr std::array kSixteenBits = {DType::kBf16, DType::kFp16};

at::Tensor read_fp32(const SliceSource& source, const Slice& slice) {
  at::Tensor values = at::empty({slice.size()}, at::kFloat);
  source(slice, DType::kFp32, values.data_ptr());
  return values;
}

// What an adapter has for one tensor of the base. Those that it lacks are null.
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
  // A plain matrix is like one expert's.
  const int64_t experts = shape.size() == 3 ? shape[0] : 1;
  const int64_t height = shape[shape.size() - 2];
  const at::Tensor downs = matrix(changes.down).unflatten(0, {experts, -1});
  const at::Tensor ups = matrix(changes.up).unflatten(1, {-1, experts});
  for (int64_t expert = rows.begin / height; expert * height < rows.end; ++expert) {
    const at::Tensor down = downs[expert] * adapter.options.scale();
    const at::Tensor up = ups.select(2, expert);
    const auto [left, right] =
        layout == WeightLayout::kOutIn ? std::pair(up, down) : std::pair(down.t(), up.t());
    const Range own = rows.intersect({expert * height, (expert + 1) * height});
    add_product(weight.narrow(0, own.begin - rows.begin, own.size()),
                left.narrow(0, own.begin - expert * height, own.size()), right);
  }
}

// For each of the 16-bit types, the norm of its rounding over that of the change.
std::array<double, 2> relative_rounding(const ExportedTensor& tensor, const SliceSource& base,
                                        const SliceSource& merged) {
  constexpr int64_t kPiece = int64_t{1} << 19;
  const auto squared = [](const at::Tensor& x) { return x.square().sum().item<double>(); };
  const Slice whole = Slice::whole(tensor.name, tensor.shape);
  std::array<double, 2> rounding{};
  double change = 0;
  for (int64_t first = 0; first < whole.size(); first += kPiece) {
    const Slice piece = whole.subslice({first, std::min(first + kPiece, whole.size())});
    const at::Tensor exact = read_fp32(merged, piece);
    change += squared(exact - read_fp32(base, piece));
    for (size_t i = 0; i < rounding.size(); ++i)
      rounding.at(i) += squared(exact - exact.to(scalar_type(kSixteenBits.at(i))));
  }
  for (double& each : rounding) each = change > 0 ? std::sqrt(each / change) : 0;
  return rounding;
}

}  // namespace

SliceSource merged_weights(const StoredModel& model) {
  return [&base = model.weights.value().store, &adapter = model.adapter.value(),
          &architecture = model.architecture](const Slice& slice, DType dtype, void* target) {
    const Changes changes(adapter, slice.tensor);
    if (!changes.any()) return base.read(slice, dtype, target);
    if (changes.whole != nullptr) return adapter.store.read(slice, dtype, target);
    const int64_t width = slice.shape.back();
    const Range rows{slice.range.begin / width, ceil_div(slice.range.end, width)};
    const at::Tensor weight =
        read_fp32(base.source(),
                  Slice::whole(slice.tensor, slice.shape).subslice(rows.scaled(width)))
            .view({rows.size(), width});
    change_rows(
        weight, rows, slice.shape, changes, adapter,
        is_of_experts(slice.tensor) ? architecture.experts()->layout : architecture.weight_layout);
    convert(weight.data_ptr<float>() + slice.range.begin % width, DType::kFp32, target, dtype,
            slice.size());
  };
}

void choose_merged_precision(ModelDescription& merged, const StoredModel& model, Log& log) {
  const SliceSource base = model.weights.value().store.source();
  std::array<double, 2> worst{};
  for (ExportedTensor& tensor : merged.tensors) {
    tensor.frozen = !Changes(model.adapter.value(), tensor.name).any();
    if (tensor.frozen || worst[1] > kMostRounding) continue;
    const std::array rounding = relative_rounding(tensor, base, merged_weights(model));
    for (size_t i = 0; i < worst.size(); ++i) worst.at(i) = std::max(worst.at(i), rounding.at(i));
  }
  if (worst[0] <= kMostRounding) return;
  const DType needed = worst[1] <= kMostRounding ? DType::kFp16 : DType::kFp32;
  const std::optional<DType> loaded = merged.stated_dtype();
  const bool has_bf16 =
      std::ranges::count(merged.tensors, DType::kBf16, &ExportedTensor::dtype) > 0;
  merged.keep_precision(needed);
  // A model that was made in bf16 may overflow if it computes in fp16.
  if (has_bf16 || loaded == DType::kBf16) merged.state_dtype(DType::kFp32);
  if (merged.stated_dtype() == loaded) return;
  log.note(formatted(
      "{} would round away too much of what the adapter adds, so those weights are stored in {} "
      "and the model loads in fp32. --dtype overrides that",
      name_of(loaded.value_or(DType::kBf16)), name_of(needed)));
}

}  // namespace zerotrain
