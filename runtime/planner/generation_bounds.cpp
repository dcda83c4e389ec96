#include "runtime/planner/generation_bounds.h"

#include "kernels/decoding/ops.h"
#include "runtime/planner/capacity.h"

namespace zerotrain {
namespace {

constexpr int64_t kShortChunk = 256;
// With this many tokens in a pass, the matmuls are near their full speed.
constexpr int64_t kAmpleDecodesOnGpu = 512;
constexpr int64_t kAmpleDecodesOnCpu = 256;
constexpr int64_t kAmplePrefillOnGpu = 8192;
constexpr int64_t kAmplePrefillOnCpu = 1024;
// Most answers end long before their limit, so a sequence is counted with at most this many new
// tokens.
constexpr int64_t kUsualAnswer = 256;
constexpr int64_t kAllWeights = int64_t{1} << 44;

}  // namespace

GenerationBounds least_bounds(const GenerationWork& work) {
  return {.prefill_tokens = std::clamp<int64_t>(
              work.longest_prompt, 1,
              std::min(kShortChunk, work.most_prefill_tokens.value_or(kShortChunk))),
          .cache_tokens = round_up(work.longest, kPageTokens)};
}

GenerationBounds ample_bounds(const GenerationWork& work, const PipelinePosition& position,
                              bool gpu, const std::function<bool(const GenerationBounds&)>& fits) {
  GenerationBounds bounds = least_bounds(work);
  const auto grow = [&](int64_t least, int64_t most, const auto& with) {
    bounds = with(largest_that_fits(least, most, [&](int64_t size) { return fits(with(size)); }));
  };
  const auto grow_field = [&](int64_t GenerationBounds::* field, int64_t most, int64_t unit = 1) {
    grow(bounds.*field / unit, most / unit, [&](int64_t units) {
      GenerationBounds grown = bounds;
      grown.*field = units * unit;
      return grown;
    });
  };
  const int64_t answers = std::max<int64_t>(work.answers, 1);
  const int64_t prompt = ceil_div(work.prompt_tokens, answers);
  const int64_t limit = ceil_div(work.new_tokens, answers);
  // Each sequence may leave a page nearly empty, and the scheduler keeps one more free for it.
  const auto cache_for = [&](int64_t sequences, int64_t length) {
    const int64_t tokens = sequences == 1 ? 0 : sequences * (length + 2 * kPageTokens);
    return std::max(
        least_bounds(work).cache_tokens,
        std::min(tokens, work.most_cache_tokens.value_or(tokens)) / kPageTokens * kPageTokens);
  };
  const int64_t most_prefill = work.most_prefill_tokens.value_or(INT64_MAX);

  // A prompt in one chunk gets the faster attention.
  grow_field(&GenerationBounds::prefill_tokens, std::min(work.longest_prompt, most_prefill));
  // Only if all weights can be held do they come before the sequences.
  grow_field(&GenerationBounds::held_bytes, kAllWeights, kAllWeights);
  const int64_t ample = position.stages.size * (gpu ? kAmpleDecodesOnGpu : kAmpleDecodesOnCpu);
  grow(1, std::min(work.most_sequences.value_or(ample), ceil_div(answers, position.replicas.size)),
       [&](int64_t sequences) {
         GenerationBounds grown = bounds;
         grown.sequences = sequences;
         grown.cache_tokens = cache_for(sequences, prompt + std::min(limit, kUsualAnswer));
         return grown;
       });
  const int64_t ample_prefill = gpu ? kAmplePrefillOnGpu : kAmplePrefillOnCpu;
  grow_field(&GenerationBounds::prefill_tokens,
             std::min(work.most_prefill_tokens.value_or(ample_prefill), work.prompt_tokens));
  grow_field(&GenerationBounds::cache_tokens, cache_for(bounds.sequences, prompt + limit),
             kPageTokens);
  grow_field(&GenerationBounds::held_bytes, kAllWeights, int64_t{1} << 20);
  return bounds;
}

}  // namespace zerotrain
