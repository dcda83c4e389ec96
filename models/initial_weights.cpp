#include "models/initial_weights.h"

#include "core/error.h"

namespace zerotrain {

InitialWeights::InitialWeights(const Model& model, uint64_t seed) : seed_(seed) {
  for (const auto& block : model) {
    for (const Parameter& parameter : block->parameters()) {
      for (const Slice& slice : parameter.pieces)
        origins_.emplace(slice.tensor, Origin{block, parameter.initializer});
    }
  }
}

void InitialWeights::read(const Slice& slice, DType dtype, void* target) {
  const auto& [block, initializer] = origins_.at(slice.tensor);
  if (std::exchange(last_block_, block.get()) != block.get()) {
    values_of_last_block_.clear();
    values_of_last_block_ = block->initial_values(seed_);
  }
  const float* given = nullptr;
  if (const auto found = values_of_last_block_.find(slice.tensor);
      found != values_of_last_block_.end()) {
    at::Tensor& unsharded = found->second;
    if (unsharded.sizes().vec() != slice.shape)
      throw InputError("{} is declared as {}, but its initial value is {}", slice.tensor,
                       describe(slice.shape), describe(unsharded.sizes().vec()));
    unsharded = unsharded.detach().to(at::kCPU, at::kFloat).contiguous();
    given = unsharded.data_ptr<float>();
  }

  std::vector<float> values(slice.size());
  const Initializer from = initializer;
  const KeyedRandom random = KeyedRandom(seed_).with("weights").with(slice.tensor);
  for (const SharedRun& run : overlap(slice, Slice::whole(slice.tensor, slice.shape))) {
    if (given != nullptr) {
      std::copy_n(given + run.in_second, run.length, &values[run.in_first]);
      continue;
    }
#pragma omp parallel for if (run.length > 4096)
    for (int64_t i = 0; i < run.length; ++i) {
      const int64_t place = run.in_second + i;
      const double standard = from.uniform ? (2 * random.uniform(place) - 1) * std::numbers::sqrt3
                                           : random.normal(place);
      values[run.in_first + i] = static_cast<float>(from.mean + from.deviation * standard);
    }
  }
  convert(values.data(), DType::kFp32, target, dtype, slice.size());
}

}  // namespace zerotrain
