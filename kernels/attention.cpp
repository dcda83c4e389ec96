#include "kernels/attention.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "core/device.h"

namespace zerotrain {
namespace {

// `count` sequences of one length, which go through LibTorch's kernel together.
at::Tensor attend(Tensors qkv, int64_t count, double scale) {
  const at::ScalarType dtype = qkv[0].scalar_type();
  const int64_t heads = qkv[0].size(1);
  for (at::Tensor& part : qkv) {
    if (part.is_cpu() && !cpu_computes_in(dtype_of(part))) part = part.to(at::kFloat);
    // The one fused CUDA kernel that takes fp32, or runs before Ampere, cannot share heads.
    if (part.size(1) != heads) part = part.repeat_interleave(heads / part.size(1), 1);
    part = part.unflatten(0, {count, -1}).transpose(1, 2);
  }
  const at::Tensor mixed =
      at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], /*attn_mask=*/{}, /*dropout_p=*/0,
                                       /*is_causal=*/qkv[0].size(2) > 1, scale);
  return mixed.transpose(1, 2).flatten(0, 1).flatten(1).to(dtype);
}

}  // namespace

at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            std::span<const int64_t> lengths, double scale) {
  if (lengths.empty()) return query.flatten(1);

  std::vector<int64_t> counts;  // of neighbouring sequences of equal length
  std::vector<int64_t> tokens;
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (i == 0 || lengths[i] != lengths[i - 1]) {
      counts.push_back(0);
      tokens.push_back(0);
    }
    ++counts.back();
    tokens.back() += lengths[i];
  }
  if (counts.size() == 1) return attend({query, key, value}, counts[0], scale);

  const Tensors queries = query.split_with_sizes(tokens);
  const Tensors keys = key.split_with_sizes(tokens);
  const Tensors values = value.split_with_sizes(tokens);
  Tensors outputs;
  for (size_t i = 0; i < counts.size(); ++i) {
    outputs.push_back(attend({queries[i], keys[i], values[i]}, counts[i], scale));
  }
  return at::cat(outputs);
}

at::Tensor cached_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            Tensors& cache, double scale) {
  ZEROTRAIN_ASSERT(cache.empty() || query.size(0) == 1);
  cache = cache.empty() ? Tensors{key, value}
                        : Tensors{at::cat({cache[0], key}), at::cat({cache[1], value})};
  return attend({query, cache[0], cache[1]}, 1, scale);
}

}  // namespace zerotrain
