#include "kernels/attention/blockwise.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/cat.h>

#include <cmath>

#include "core/slice.h"
#include "kernels/autograd.h"
#include "kernels/matmul.h"

namespace zerotrain {
namespace {

// How many queries of each sequence go into a block, so that it has about 2^24 scores.
int64_t queries_in_a_block(int64_t tokens, int64_t heads) {
  return std::clamp<int64_t>((int64_t{1} << 24) / std::max<int64_t>(tokens * heads, 1), 8, 256);
}

// The scaled scores of batched queries and keys. They are in fp32, as in the fused kernels, because
// bf16 would move a score of 40 by up to an eighth.
at::Tensor scores_of(const at::Tensor& queries, const at::Tensor& keys, double scale) {
  const auto backward = [=](const Tensors& gradients) -> Tensors {
    const at::Tensor d_scores = gradients[0].to(keys.scalar_type());
    const at::Tensor d_queries = queries.new_empty(queries.sizes());
    const at::Tensor d_keys = keys.new_empty(keys.sizes());
    write_matmul(d_queries, d_scores, keys, scale);
    write_matmul(d_keys, d_scores.mT(), queries, scale);
    return {d_queries, d_keys};
  };
  return record({queries, keys}, [&]() -> Recorded {
    const at::Tensor unscaled = keys.scalar_type() == at::kFloat
                                    ? queries.bmm(keys.mT())
                                    : at::bmm(queries, keys.mT(), at::kFloat);
    return {{unscaled.mul_(scale)}, backward};
  })[0];
}

// The queries, the keys and the values are each [count, tokens, heads, head_size].
at::Tensor attend_block(const Kernels& kernels, Tensors qkv, const at::Tensor& sinks,
                        const AttentionScores& rule, const Dropout& dropout) {
  const at::ScalarType dtype = qkv[0].scalar_type();
  const int64_t queries = qkv[0].size(1);
  const int64_t keys = qkv[1].size(1);
  const int64_t kv_heads = qkv[1].size(2);
  for (at::Tensor& part : qkv) {
    if (part.is_cpu()) part = part.to(at::kFloat);  // only a GPU's matmul can output fp32
    // The heads that share keys go in as more queries, so no key is repeated.
    part = part.transpose(1, 2).unflatten(1, {kv_heads, -1}).flatten(2, 3);
  }
  at::Tensor scores = scores_of(qkv[0].flatten(0, 1), qkv[1].flatten(0, 1), rule.scale)
                          .view({qkv[0].size(0), kv_heads, -1, queries, keys});
  if (rule.softcap > 0) scores = (scores / rule.softcap).tanh() * rule.softcap;
  const int64_t own_key = keys - queries;  // the index of the first query's own key
  const at::Tensor seen = scores.new_ones({queries, keys}, at::kBool)
                              .tril(own_key)
                              .triu(own_key + 1 - std::min(rule.window, keys));
  scores = scores.masked_fill(seen.logical_not(), -INFINITY);
  if (sinks.defined()) {
    const at::Tensor column = sinks.to(at::kFloat).view({kv_heads, -1, 1, 1});
    scores = at::cat({scores, column.expand_as(scores.narrow(-1, 0, 1))}, -1);
  }
  const at::Tensor weights =
      sinks.defined() ? scores.softmax(-1).narrow(-1, 0, keys) : scores.softmax(-1);
  scores.reset();
  const at::Tensor kept = drop(kernels, weights.to(qkv[2].scalar_type()).flatten(0, -2), dropout);
  const at::Tensor mixed = kept.reshape(weights.sizes()).flatten(2, 3).matmul(qkv[2]);
  return mixed.unflatten(2, {-1, queries}).flatten(1, 2).transpose(1, 2).flatten(2).to(dtype);
}

// The dropout of a block's attention weights, which have a row for each sequence, head and query.
Dropout of_block(Dropout dropout, int64_t count, int64_t heads, Range queries, int64_t first_key) {
  if (!dropout) return dropout;
  const at::Tensor of_heads =
      at::arange(dropout.first, dropout.first + heads, dropout.row_keys.options());
  const at::Tensor of_queries =
      dropout.row_keys.view({count, 1, -1}).slice(2, queries.begin, queries.end);
  dropout.row_keys = (of_queries + of_heads.unsqueeze(1) * int64_t{kKeyStepOfAHead}).flatten();
  dropout.first = first_key;
  return dropout;
}

}  // namespace

at::Tensor blockwise_attention(const Kernels& kernels, const Tensors& qkv, int64_t count,
                               const AttentionScores& scores, const Dropout& dropout) {
  const at::Tensor keys = qkv[1].unflatten(0, {count, -1});
  const at::Tensor values = qkv[2].unflatten(0, {count, -1});
  int64_t position = keys.size(1) - qkv[0].size(0) / count;
  const int64_t block = queries_in_a_block(qkv[1].size(0), qkv[0].size(1));
  Tensors outputs;
  for (const at::Tensor& queries : qkv[0].unflatten(0, {count, -1}).split(block, 1)) {
    const int64_t first = std::max<int64_t>(position + 1 - scores.window, 0);
    const Dropout dropped =
        of_block(dropout, count, queries.size(2), {position, position + queries.size(1)}, first);
    position += queries.size(1);
    outputs.push_back(recomputed(
        {queries, keys.slice(1, first, position), values.slice(1, first, position), qkv[3]},
        [=](const Tensors& parts) -> Tensors {
          return {attend_block(kernels, {parts[0], parts[1], parts[2]}, parts[3], scores, dropped)};
        })[0]);
  }
  return at::cat(outputs, 1).flatten(0, 1);
}

int64_t blockwise_attention_workspace(int64_t tokens, int64_t heads) {
  constexpr int64_t kBytesAScore = 5 * sizeof(float);  // five fp32 copies are alive at once
  return std::min(queries_in_a_block(tokens, heads), tokens) * tokens * heads * kBytesAScore;
}

}  // namespace zerotrain
