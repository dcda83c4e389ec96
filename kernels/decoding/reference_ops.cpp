#include "kernels/decoding/reference_ops.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <cmath>

#include "kernels/array.h"
#include "kernels/decoding/ops.h"
#include "kernels/recurrent/unfused.h"
#include "kernels/scramble.h"

namespace zerotrain {
namespace {

void reference_paged_attention(const PagedAttention& op) {
  const auto integers = [&](const int64_t* data, int64_t count) {
    return view_of(data, at::kLong, {count}, op.cache);
  };
  const at::Tensor positions = integers(op.positions, op.tokens).cpu();
  const at::Tensor first_pages = integers(op.first_pages, op.tokens).cpu();
  const at::Tensor pages = integers(op.pages, op.page_count);
  const at::Tensor cache = view_of(op.cache, {op.cache_rows, 2, op.kv_heads, op.head_size});
  const int64_t stride = op.queries.token_stride;
  const int64_t width = op.heads * op.head_size;
  const at::Tensor queries = view_of(op.queries.array, {(op.tokens - 1) * stride + width});
  const at::Tensor out =
      view_of(op.out, {op.tokens, op.kv_heads, op.heads / op.kv_heads, op.head_size});
  for (int64_t token = 0; token < op.tokens; ++token) {
    const int64_t end = positions[token].item<int64_t>() + 1;
    const at::Tensor keys = at::arange(end - std::min(end, op.scores.window), end, pages.options());
    const at::Tensor own_pages =
        pages.index_select(0, keys.floor_divide(kPageTokens) + first_pages[token].item());
    // [2, kv_heads, keys, head_size]
    const at::Tensor seen = cache.index_select(0, own_pages * kPageTokens + keys % kPageTokens)
                                .to(at::kFloat)
                                .permute({1, 2, 0, 3});
    const at::Tensor query = queries.narrow(0, token * stride, width).view_as(out[token]);
    at::Tensor scores = query.to(at::kFloat).bmm(seen[0].mT()) * op.scores.scale;
    if (op.scores.softcap > 0) scores = (scores / op.scores.softcap).tanh() * op.scores.softcap;
    if (is_present(op.sinks))
      scores = at::cat({scores, as_fp32(op.sinks, {op.kv_heads, query.size(1), 1})}, 2);
    out[token].copy_(scores.softmax(2).narrow(2, 0, keys.size(0)).bmm(seen[1]));
  }
}

void reference_recurrent_step(const RecurrentStep& op) {
  const RecurrentHeads heads{op.key_heads, op.value_heads, op.key_size, op.value_size,
                             op.skips != nullptr ? RecurrentRule::kMamba : RecurrentRule::kDelta};
  const at::Tensor skips =
      op.skips != nullptr ? view_of(op.skips, at::kFloat, op.value_heads, op.qkv) : at::Tensor();
  const at::Tensor slots = view_of(op.slots, at::kLong, {op.sequences}, op.qkv);
  const at::Tensor states =
      view_of(op.states, {op.slot_count, op.value_heads, op.key_size, op.value_size});
  const auto of_heads = [&](const float* data) {
    return view_of(data, at::kFloat, {op.sequences, 1, op.value_heads}, op.qkv);
  };
  for (int64_t i = 0; i < op.sequences; ++i) {
    const at::Tensor slot = slots.narrow(0, i, 1);
    const at::Tensor state = states.index_select(0, slot)[0];
    const RecurrentInputs inputs{view_of(op.qkv, {op.sequences, 1, heads.qkv_channels()})[i],
                                 of_heads(op.log_decays)[i], of_heads(op.strengths)[i],
                                 slot.new_ones({1}), skips};
    view_of(op.out, {op.sequences, 1, heads.value_channels()})[i].copy_(
        recur_unfused(reference_kernels(), heads, inputs, state));
    states.index_copy_(0, slot, state.unsqueeze(0));
  }
}

void reference_sample_tokens(const SampleTokens& op) {
  const at::Tensor scores = view_of(op.scores, {op.rows, op.columns});
  at::Tensor weights = ((scores - scores.amax(1, /*keepdim=*/true)) / op.temperature).exp();
  if (op.floors != nullptr)
    weights.masked_fill_(scores < view_of(op.floors, at::kFloat, {op.rows, 1}, op.scores), 0);
  if (op.top_p < 1) {
    const at::Tensor sorted = std::get<0>(weights.sort(1, /*descending=*/true));
    const at::Tensor sums = sorted.cumsum(1);
    const at::Tensor is_out = sums - sorted >= sums.slice(1, -1) * op.top_p;
    weights.masked_fill_(weights < sorted.masked_fill(is_out, 1).amin(1, /*keepdim=*/true), 0);
  }
  weights.masked_fill_(weights < op.min_p, 0);

  const at::Tensor keys = view_of(op.keys, at::kLong, {op.rows, 1}, op.scores);
  const at::Tensor first = scramble(at::arange(op.columns, keys.options()) ^ keys, 0);
  const at::Tensor bits = scramble(first ^ keys.bitwise_right_shift(32), 0);
  const at::Tensor uniform =
      ((bits.bitwise_right_shift(1).to(at::kFloat) + 0.5) * kUniformStep).clamp_max(kMostUniform);
  view_of(op.tokens, at::kLong, {op.rows}, op.scores)
      .copy_((weights / -(-uniform).log1p()).argmax(1));
}

}  // namespace

void add_reference_ops_for_decoding(Kernels& kernels) {
  kernels.paged_attention = reference_paged_attention;
  kernels.recurrent_step = reference_recurrent_step;
  kernels.sample_tokens = reference_sample_tokens;
}

}  // namespace zerotrain
