#pragma once

#include <span>

#include "core/aten.h"

namespace zerotrain {

// Causal attention within each of several sequences that lie end to end, with no padding.
// `query` is [tokens, heads, head_size]; `key` and `value` may have fewer heads, each shared by
// consecutive query heads. Returns [tokens, heads * head_size].
at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            std::span<const int64_t> lengths, double scale);

// The same for the next tokens of one sequence: a whole prompt first, then one token at a time.
// `cache` starts empty and keeps the keys and values. Not differentiable.
at::Tensor cached_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            Tensors& cache, double scale);

}  // namespace zerotrain
