#include "kernels/attention/cudnn.h"

#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>

#include <bit>
#include <cmath>
#include <numeric>

#include "kernels/attention/padded_rows.h"

namespace zerotrain {
namespace {

// Backward can give NaN where the last tile of keys is not full (pytorch#196678).
constexpr int64_t kKeysInACudnnTile = 128;
constexpr int64_t kLengthsInADoubling = 4;

}  // namespace

// The gain grows with the work, and must pay for a call's launches. The copies grow with the length
// alone, and eat the gain below about a thousand tokens.
int64_t shortest_for_cudnn(int64_t heads, int64_t head_size) {
  const double length = std::sqrt(0x1p33 / static_cast<double>(heads * head_size));
  return std::max<int64_t>(std::llround(length), 1024);
}

int64_t padded_for_cudnn(int64_t length) {
  const auto power_of_two = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(length)));
  return round_up(length, std::max(power_of_two / kLengthsInADoubling, kKeysInACudnnTile));
}

std::vector<CudnnBatch> cudnn_batches(const CudnnLengths& taken, std::span<const int64_t> lengths) {
  const int64_t tokens = std::reduce(lengths.begin(), lengths.end());
  if (tokens > kMostTokensForCudnn) return {};
  if (std::ranges::count(lengths, taken.equal) == std::ssize(lengths))
    return {{{0, tokens}, std::ssize(lengths), taken.equal}};
  std::vector<CudnnBatch> batches;
  int64_t first = 0;
  int64_t squared_lengths = 0;
  for (const int64_t length : lengths) {
    if (taken.shortest <= length && length <= taken.longest) {
      batches.push_back({{first, first + length}, 1, padded_for_cudnn(length)});
      squared_lengths += length * length;
    }
    first += length;
  }
  // Joining the calls' results copies those of the short sequences too.
  if (squared_lengths < taken.shortest * tokens) batches.clear();
  return batches;
}

at::Tensor CudnnCall::forward(const at::Tensor& qkv, int64_t heads) {
  const Tensors in = Heads::of(operand(qkv), heads).parts;
  at::Tensor out;
  std::tie(out, log_sum_exps_, std::ignore, std::ignore, std::ignore, std::ignore, seed_, offset_,
           std::ignore) =
      at::_scaled_dot_product_cudnn_attention(in[0], in[1], in[2], /*attn_bias=*/{},
                                              /*compute_log_sumexp=*/true, /*dropout_p=*/0,
                                              /*is_causal=*/true, /*return_debug_mask=*/false,
                                              scale_);
  return by_token(out);
}

// The output's gradient is zero in the padding, so the padding adds nothing to any other gradient.
// LibTorch finds a plan by the strides of the queries, keys and values alone, so the other operands
// must always be contiguous.
Tensors CudnnCall::backward(const at::Tensor& qkv, const at::Tensor& out,
                            const at::Tensor& d_out) const {
  const Tensors in = Heads::of(operand(qkv), out.size(1)).parts;
  const auto [d_queries, d_keys, d_values] = at::_scaled_dot_product_cudnn_attention_backward(
      operand(d_out.contiguous().slice(0, 0, batch_.tokens.end)), in[0], in[1], in[2], operand(out),
      log_sum_exps_, seed_, offset_, /*attn_bias=*/{}, /*cum_seq_q=*/{}, /*cum_seq_k=*/{},
      batch_.length, batch_.length, /*dropout_p=*/0, /*is_causal=*/true, scale_);
  return {by_token(d_queries), by_token(d_keys), by_token(d_values)};
}

// No query looks past itself, so the tokens that follow a sequence serve as its padding, and
// nothing is copied unless the tile ends first.
at::Tensor CudnnCall::operand(const at::Tensor& all) const {
  return padded_rows(all, batch_.tokens.begin, batch_.count * batch_.length)
      .unflatten(0, {batch_.count, batch_.length})
      .transpose(1, 2);
}

// cuDNN lays its results out like the queries, token by token, so this is a view.
at::Tensor CudnnCall::by_token(const at::Tensor& result) const {
  return result.transpose(1, 2).flatten(0, 1).slice(0, 0, batch_.tokens.size());
}

// The peak is a tile of one sequence, whose operands are all padded copies. cuDNN sums the queries'
// gradient in fp32, and has the gradients of the keys and values once for each query head.
int64_t cudnn_attention_workspace(const AttentionShape& shape, int64_t element_bytes) {
  const auto& [tokens, heads, kv_heads, head_size, has_sinks] = shape;
  if (element_bytes != 2 || head_size > kWidestCudnnHead || has_sinks ||
      tokens < shortest_for_cudnn(heads, head_size))
    return 0;
  const int64_t length = std::min(tokens, kMostTokensForCudnn);
  const int64_t padding = length / kLengthsInADoubling;
  const int64_t inputs = heads + 2 * kv_heads;
  const int64_t others = 6 * heads;
  return ((length + padding) * (inputs + others) + padding * inputs) * head_size * element_bytes;
}

}  // namespace zerotrain
