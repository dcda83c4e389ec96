#include "checkpoint/pretrained/adapter_experts.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "core/error.h"
#include "core/regex.h"
#include "device/aten.h"
#include "models/lora/tuning_plan.h"

namespace zerotrain {
namespace {

// The adapters that are fused into one: every expert's adapter of one projection, or of the gate
// and up projections.
struct Parts {
  int64_t experts = 0;
  int64_t projections = 0;
  int64_t rank = 0;
  std::vector<StoredSlice> downs;  // by expert, and then by projection
  std::vector<StoredSlice> ups;
};

// The A matrices only need to be stacked.
void add_fused_down(std::vector<StoredSlice>& tensors, const std::string& name,
                    const Parts& parts) {
  const Shape shape{std::ssize(parts.downs) * parts.rank, parts.downs[0].slice.shape[1]};
  for (int64_t first = 0; StoredSlice part : parts.downs) {
    std::tie(part.slice.tensor, part.slice.shape) = std::tie(name, shape);
    part.slice.box.offset = std::exchange(first, first + part.slice.size());
    tensors.push_back(std::move(part));
  }
}

// The fused B matrix is [outputs, rank, experts], block-diagonal in its first two dimensions.
StoredSlice fused_up(const std::string& name, const Parts& parts) {
  const int64_t height = parts.ups[0].slice.shape[0];
  const int64_t columns = parts.projections * parts.rank * parts.experts;
  const auto expand = [=, store = TensorStore(parts.ups)](Range elements, void* target) {
    const Range rows{elements.begin / columns, ceil_div(elements.end, columns)};
    const at::Tensor fused =
        at::zeros({rows.size(), parts.projections, parts.rank, parts.experts}, at::kFloat);
    for (int64_t i = 0; i < std::ssize(parts.ups); ++i) {
      const int64_t projection = i % parts.projections;
      const Range own = rows.intersect({projection * height, (projection + 1) * height});
      if (own.empty()) continue;
      const at::Tensor values = at::empty({own.size(), parts.rank}, at::kFloat);
      store.read(parts.ups[i].slice.subslice(own.shifted(-projection * height).scaled(parts.rank)),
                 DType::kFp32, values.data_ptr());
      fused.narrow(0, own.begin - rows.begin, own.size())
          .select(1, projection)
          .select(2, i / parts.projections)
          .copy_(values);
    }
    std::copy_n(fused.data_ptr<float>() + elements.begin % columns, elements.size(),
                static_cast<float*>(target));
  };
  return {.slice = Slice::whole(name, {parts.projections * height, columns}),
          .file = parts.ups[0].file,
          .expand = expand};
}

Parts take_parts(std::map<std::string, StoredSlice>& by_name, const std::string& module,
                 std::span<const std::string> projections, int64_t experts, int64_t rank) {
  Parts parts{experts, std::ssize(projections), rank};
  const Path file = by_name.begin()->second.file->path();
  const auto take = [&](const std::string& name, std::vector<StoredSlice>& all, size_t rank_dim) {
    const auto found = by_name.extract(name);
    const Shape shape = found && !found.mapped().foreign ? found.mapped().slice.shape : Shape();
    if (shape.size() != 2 || element_count(shape) == 0 || shape[rank_dim] != rank ||
        (!all.empty() && shape != all[0].slice.shape)) {
      throw InputError(
          "{} lacks {}, or has it in another shape. zerotrain needs the same adapters on all of a "
          "layer's experts, and on both their gate and up projections. Have PEFT merge it first",
          file.string(), name);
    }
    all.push_back(found.mapped());
  };
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (const std::string& projection : projections) {
      take(formatted("{}.{}.{}{}", module, expert, projection, kLoraDown), parts.downs, 0);
      take(formatted("{}.{}.{}{}", module, expert, projection, kLoraUp), parts.ups, 1);
    }
  }
  return parts;
}

}  // namespace

bool fuse_adapters_of_experts(std::vector<StoredSlice>& tensors, int64_t rank,
                              const Architecture& architecture) {
  const std::optional<ExpertTensors> spec = architecture.expert_tensors();
  if (!spec) return false;
  const auto is_of_one_expert = [](const StoredSlice& stored) {
    return is_ascii_match(stored.slice.tensor, R"(.*\.experts\.\d+\..*)");
  };
  std::map<std::string, StoredSlice> by_name;
  for (const StoredSlice& stored : tensors) {
    if (is_of_one_expert(stored)) by_name.emplace(stored.slice.tensor, stored);
  }
  std::erase_if(tensors, is_of_one_expert);

  bool has_doubled = false;
  for (int64_t layer = 0; layer < architecture.depth(); ++layer) {
    const std::string module = architecture.names.of_layer(layer).append(spec->module);
    for (const std::string_view fused : {spec->input, kExpertsOutput}) {
      const auto projections = architecture.names.expert_modules_in(fused);
      if (std::ranges::none_of(projections, [&](const std::string& projection) {
            return by_name.contains(formatted("{}.0.{}{}", module, projection, kLoraDown));
          }))
        continue;
      const Parts parts = take_parts(by_name, module, projections, spec->count, rank);
      add_fused_down(tensors, formatted("{}.{}{}", module, fused, kLoraDown), parts);
      tensors.push_back(fused_up(formatted("{}.{}{}", module, fused, kLoraUp), parts));
      has_doubled |= projections.size() > 1;
    }
  }
  for (auto& [name, left_over] : by_name) tensors.push_back(std::move(left_over));
  return has_doubled;
}

}  // namespace zerotrain
