#include "generation/sampler.h"

#include <ATen/TensorOperators.h>

#include "core/error.h"

namespace zerotrain {

int32_t Sampler::choose(const at::Tensor& logits, int64_t position) const {
  const auto& [temperature, top_k, top_p, seed] = options_;
  if (logits.isnan().any().item<bool>())
    throw Error("the model's logits are NaN. Try --dtype bf16 or fp32");
  if (temperature == 0) return logits.argmax().item<int32_t>();
  const auto [sorted, ids] = logits.to(at::kDouble).sort(/*stable=*/true, 0, /*descending=*/true);
  const at::Tensor cumulative = (sorted.slice(0, 0, top_k) / temperature).softmax(0).cumsum(0);
  const int64_t last = std::min(cumulative.lt(top_p).sum().item<int64_t>(), cumulative.size(0) - 1);
  const double drawn = random_.uniform(position) * cumulative[last].item<double>();
  return ids[std::min(cumulative.le(drawn).sum().item<int64_t>(), last)].item<int32_t>();
}

}  // namespace zerotrain
