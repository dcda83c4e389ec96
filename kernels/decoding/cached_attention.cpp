#include "kernels/decoding/cached_attention.h"

#include <ATen/ops/cat.h>

#include "core/slice.h"
#include "kernels/array.h"

namespace zerotrain {
namespace {

// Enough warps to keep a large GPU's memory busy, each with enough keys to pay for joining it.
int64_t splits_for(int64_t tokens, int64_t kv_heads, int64_t keys) {
  constexpr int64_t kAmpleWarps = 8192;
  constexpr int64_t kFewestKeys = 32;
  constexpr int64_t kMostSplits = 64;
  return std::clamp<int64_t>(std::min(kAmpleWarps / (tokens * kv_heads), keys / kFewestKeys), 1,
                             kMostSplits);
}

at::Tensor attention_from_pages(const Kernels& kernels, const Heads& heads, const at::Tensor& cache,
                                const PagedTokens& paged, const AttentionScores& scores) {
  const int64_t first = paged.fresh.query_offsets.back();
  const at::Tensor queries = heads.parts[0].slice(0, first);
  const at::Tensor out = queries.new_empty(queries.sizes());
  PagedAttention op{.tokens = queries.size(0),
                    .heads = queries.size(1),
                    .kv_heads = cache.size(1) / 2,
                    .head_size = queries.size(2),
                    .scores = scores,
                    .queries = {array_of(queries[0]), queries.stride(0)},
                    .sinks = array_of(heads.sinks),
                    .cache = array_of(cache),
                    .cache_rows = cache.size(0),
                    .positions = paged.positions.data_ptr<int64_t>() + first,
                    .first_pages = paged.first_pages.data_ptr<int64_t>() + first,
                    .pages = paged.pages.data_ptr<int64_t>(),
                    .page_count = paged.pages.size(0),
                    .out = array_of(out)};
  at::Tensor split_outs;
  at::Tensor split_log_sum_exps;
  if (!out.is_cpu()) {
    op.splits = splits_for(op.tokens, op.kv_heads, std::min(paged.longest, scores.window));
    split_outs = out.new_empty({op.splits * out.numel()}, at::kFloat);
    split_log_sum_exps = out.new_empty({op.splits * op.tokens * op.heads}, at::kFloat);
    op.split_outs = array_of(split_outs);
    op.split_log_sum_exps = split_log_sum_exps.data_ptr<float>();
  }
  (op.head_size > kWidestPagedHead ? reference_kernels() : kernels).paged_attention(op);
  return out.flatten(1);
}

}  // namespace

at::Tensor cached_attention(const Kernels& kernels, const Heads& heads, const at::Tensor& cache,
                            const PagedTokens& tokens, const AttentionScores& scores) {
  if (heads.packed.size(0) == 0) return heads.parts[0].flatten(1);
  cache.index_copy_(0, tokens.rows, heads.packed.slice(1, heads.count()));
  const int64_t fresh = tokens.fresh.query_offsets.back();
  Tensors parts;
  if (fresh > 0) {
    Heads of_fresh = Heads::of(heads.packed.narrow(0, 0, fresh), heads.count());
    of_fresh.sinks = heads.sinks;
    parts.push_back(causal_attention(kernels, of_fresh, tokens.fresh, scores));
  }
  if (fresh < heads.packed.size(0))
    parts.push_back(attention_from_pages(kernels, heads, cache, tokens, scores));
  return parts.size() == 1 ? parts[0] : at::cat(parts);
}

}  // namespace zerotrain
