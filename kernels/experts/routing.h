// Takes tokens to the experts that they choose, and the results back. No token is dropped.
#pragma once

#include "kernels/experts/grouped.h"

namespace zerotrain {

struct RoutedTokens {
  at::Tensor ids;         // [tokens, chosen]
  at::Tensor weights;     // likewise, in fp32, and differentiable
  at::Tensor places;      // likewise: each one's row, when they are sorted by expert
  at::Tensor sorted_ids;  // the expert of each such row
  Groups groups;
};

// From the router's logits [tokens, experts]. There must be a token.
RoutedTokens route_tokens(const Kernels& kernels, const at::Tensor& logits, int64_t chosen,
                          bool renormalizes);

// A copy of its token's row for each choice. Backward makes them again, so only `x` is kept.
Features spread(const Kernels& kernels, const Features& x, const RoutedTokens& choices);

// For each token, the weighted sum of its choices' rows.
at::Tensor combine(const Kernels& kernels, const at::Tensor& rows, const RoutedTokens& choices);

}  // namespace zerotrain
