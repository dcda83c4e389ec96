// MoE routing: takes tokens to the experts that they choose, and the results back. No token is
// dropped.
#pragma once

#include "kernels/experts/grouped.h"

namespace zerotrain {

struct RoutedTokens {
  at::Tensor ids;      // [tokens, top_k]: the chosen experts
  at::Tensor weights;  // [tokens, top_k], in fp32 and differentiable
  at::Tensor places;   // [tokens, top_k]: each routed token's row once sorted, or kElsewhere
  at::Tensor order;    // the routed token of each sorted row
  Groups groups;
};

// Routes tokens by the router's logits [tokens, experts]. There must be at least one token.
RoutedTokens route_tokens(const Kernels& kernels, const at::Tensor& logits, int64_t top_k,
                          bool renormalizes);

// `bias` is fp32 [experts], and may be undefined.
RoutedTokens route_by_sigmoid(const Kernels& kernels, const at::Tensor& logits,
                              const at::Tensor& bias, int64_t top_k, bool renormalizes,
                              const SigmoidRouting& routing);

// Sorts the tokens that are routed to `experts`, which make `rows` rows.
RoutedTokens sorted_by_expert(const Kernels& kernels, const at::Tensor& ids,
                              const at::Tensor& weights, Range experts, int64_t rows);

// Copies each token's row to each of its experts. Backward makes the copies again, so only `x` is
// kept.
ProjectionInput spread(const Kernels& kernels, const ProjectionInput& x,
                       const RoutedTokens& routed_tokens);

// The activation of each row, times its routing weight. Since the weights come before the
// experts' output projection, their gradient does not need that projection's result, which is then
// neither saved nor recomputed.
at::Tensor activate_and_weigh(const Kernels& kernels, const at::Tensor& x, Activation function,
                              bool gated, const RoutedTokens& routed_tokens);

// Returns, for each token, the sum of its experts' rows.
at::Tensor combine(const Kernels& kernels, const at::Tensor& rows,
                   const RoutedTokens& routed_tokens, const Onto& onto);

}  // namespace zerotrain
