#include "models/random_weights.h"

namespace zerotrain {

RandomWeights::RandomWeights(const std::vector<TensorSpec>& tensors, uint64_t seed)
    : random_(KeyedRandom(seed).with("weights")) {
  for (const TensorSpec& tensor : tensors) initializers_[tensor.name] = tensor.initializer;
}

void RandomWeights::read(const Slice& slice, DType dtype, void* target) const {
  std::vector<float> values(slice.size());
  const Initializer& from = initializers_.at(slice.tensor);
  const KeyedRandom random = random_.with(slice.tensor);
  for (const SharedRun& run : overlap(slice, Slice::whole(slice.tensor, slice.shape))) {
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
