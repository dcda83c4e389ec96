#include "generation/sampler.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "kernels/array.h"
#include "kernels/decoding/ops.h"

namespace zerotrain {
namespace {

at::Tensor penalized(const at::Tensor& logits, const at::Tensor& marks, double penalty) {
  if (penalty == 1) return logits;
  return at::where(marks, at::where(logits < 0, logits * penalty, logits / penalty), logits);
}

at::Tensor choose(const Kernels& kernels, const at::Tensor& scores, const SamplingOptions& options,
                  const at::Tensor& keys) {
  // A temperature that is 0 as a float is greedy too.
  const auto temperature = static_cast<float>(options.temperature);
  if (temperature < std::numeric_limits<float>::min()) return scores.argmax(1);
  at::Tensor floors;
  if (options.top_k > 0 && options.top_k < scores.size(1))
    floors = std::get<0>(scores.topk(options.top_k, 1, /*largest=*/true, /*sorted=*/false)).amin(1);
  at::Tensor tokens = keys.new_empty(keys.sizes());
  kernels.sample_tokens({.rows = scores.size(0),
                         .columns = scores.size(1),
                         .scores = array_of(scores),
                         .floors = floors.defined() ? floors.data_ptr<float>() : nullptr,
                         .temperature = temperature,
                         .top_p = static_cast<float>(options.top_p),
                         .min_p = static_cast<float>(options.min_p),
                         .keys = keys.data_ptr<int64_t>(),
                         .tokens = tokens.data_ptr<int64_t>()});
  return tokens;
}

}  // namespace

at::Tensor sample(const Kernels& kernels, const at::Tensor& logits, const SamplingOptions& options,
                  const at::Tensor& keys, const at::Tensor& marks) {
  const at::Tensor tokens =
      choose(kernels, penalized(logits, marks, options.repetition_penalty), options, keys);
  const at::Tensor log_sum_exps = logits.new_empty(tokens.sizes());
  const at::Tensor chosen = logits.new_empty(tokens.sizes());
  kernels.log_sum_exp({logits.size(0), logits.size(1), array_of(logits), tokens.data_ptr<int64_t>(),
                       log_sum_exps.data_ptr<float>(), chosen.data_ptr<float>()});
  return at::stack({tokens.to(at::kDouble), (chosen - log_sum_exps).to(at::kDouble)}, 1);
}

}  // namespace zerotrain
