#include "models/initial_weights.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <numbers>

#include "core/error.h"

namespace zerotrain {
namespace {

// Standard normal numbers by the Box-Muller transform, on ATen's vectorised functions.
void draw_normal(const KeyedRandom& random, int64_t first, std::span<float> values) {
  const at::Tensor angles = at::empty(std::ssize(values));
  auto* angle = angles.data_ptr<float>();
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t drawn = random.bits(first + i);
    values[i] = static_cast<float>(static_cast<int>(drawn >> 40) + 1) * 0x1p-24F;
    angle[i] = static_cast<float>(static_cast<int>(drawn & 0xFFFFFFU)) *
               (0x1p-23F * std::numbers::pi_v<float>);
  }
  at::from_blob(values.data(), angles.sizes()).log_().mul_(-2).sqrt_().mul_(angles.cos_());
}

void draw(const Initializer& from, const KeyedRandom& random, int64_t first,
          std::span<float> values) {
  if (!from.uniform) draw_normal(random, first, values);
  for (size_t i = 0; i < values.size(); ++i) {
    const double standard =
        from.uniform ? (2 * random.uniform(first + i) - 1) * std::numbers::sqrt3 : values[i];
    values[i] = static_cast<float>(from.mean + from.deviation * standard);
  }
}

}  // namespace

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
    constexpr int64_t kInCache = 1 << 14;
#pragma omp parallel for if (run.length > kInCache)
    for (int64_t i = 0; i < run.length; i += kInCache) {
      draw(from, random, run.in_second + i,
           std::span(values).subspan(run.in_first + i, std::min(kInCache, run.length - i)));
    }
  }
  convert(values.data(), DType::kFp32, target, dtype, slice.size());
}

}  // namespace zerotrain
