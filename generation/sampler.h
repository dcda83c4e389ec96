#pragma once

#include <optional>

#include "core/random.h"
#include "device/aten.h"

namespace zerotrain {

struct SamplingOptions {
  double temperature = 0;  // 0 is greedy
  std::optional<int64_t> top_k;
  double top_p = 1;
  uint64_t seed = 0;
};

// Applies temperature, top-k and top-p in that order, as transformers does.
class Sampler {
 public:
  explicit Sampler(const SamplingOptions& options)
      : options_(options), random_(KeyedRandom(options.seed).with("sampling")) {}

  // Chooses a token from one position's logits, which are on the host. The random draw depends only
  // on the seed and the position.
  int32_t choose(const at::Tensor& logits, int64_t position) const;

 private:
  SamplingOptions options_;
  KeyedRandom random_;
};

}  // namespace zerotrain
