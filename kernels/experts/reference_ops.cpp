#include "kernels/experts/reference_ops.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros_like.h>

#include "kernels/array.h"
#include "kernels/experts/ops.h"

namespace zerotrain {
namespace {

at::Tensor by_routed_token(const Routing& op, const void* data, at::ScalarType type) {
  return view_of(data, type, {op.tokens, op.top_k}, op.logits);
}

void reference_route(const Routing& op) {
  const at::Tensor logits = as_fp32(op.logits, {op.tokens, op.experts});
  const at::Tensor ids =
      std::get<1>(logits.sort(/*stable=*/true, 1, /*descending=*/true)).narrow(1, 0, op.top_k);
  by_routed_token(op, op.ids, at::kLong).copy_(ids);
  by_routed_token(op, op.weights, at::kFloat)
      .copy_(op.renormalizes ? logits.gather(1, ids).softmax(1) : logits.softmax(1).gather(1, ids));
}

void reference_route_backward(const RoutingBackward& backward) {
  const Routing& op = backward.forward;
  const at::Tensor logits = as_fp32(op.logits, {op.tokens, op.experts});
  const auto by_expert = [&](const at::Tensor& values) {
    return at::zeros_like(logits).scatter_(1, by_routed_token(op, op.ids, at::kLong), values);
  };
  const at::Tensor weights = by_routed_token(op, op.weights, at::kFloat);
  const at::Tensor terms = weights * by_routed_token(op, backward.d_weights, at::kFloat);
  const at::Tensor probabilities = op.renormalizes ? by_expert(weights) : logits.softmax(1);
  view_of(backward.d_logits, logits.sizes())
      .copy_(by_expert(terms) - probabilities * terms.sum(1, /*keepdim=*/true));
}

void reference_sort_routed_tokens(const SortRoutedTokens& op) {
  const auto longs = [&](const int64_t* data) {
    return view_of(data, at::kLong, op.routed_tokens, op.counts);
  };
  const auto [sorted, order] = longs(op.ids).sort(/*stable=*/true, 0, /*descending=*/false);
  longs(op.sorted_ids).copy_(sorted);
  longs(op.places).copy_(order.argsort());
  const at::Tensor counts =
      sorted.new_zeros({op.experts}).index_add_(0, sorted, at::ones_like(sorted));
  view_of(op.counts, op.experts).copy_(counts);
  view_of(op.ends, at::kInt, op.experts, op.counts).copy_(counts.cumsum(0));
}

at::Tensor places_of(const RoutedRows& op) {
  return view_of(op.places, at::kLong, op.tokens * op.top_k, op.of_tokens);
}

// The routed tokens' rows in token order: fp32 [tokens, top_k, hidden_size].
at::Tensor by_token(const RoutedRows& op, Array of_routed_tokens) {
  return as_fp32(of_routed_tokens, {op.tokens * op.top_k, op.hidden_size})
      .index_select(0, places_of(op))
      .view({op.tokens, op.top_k, op.hidden_size});
}

at::Tensor weighted(const RoutedRows& op, const at::Tensor& rows) {
  if (op.weights == nullptr) return rows;
  return rows * view_of(op.weights, at::kFloat, {op.tokens, op.top_k, 1}, op.of_tokens);
}

void reference_spread_rows(const SpreadRows& spread) {
  const RoutedRows& op = spread.rows;
  const at::Tensor x =
      as_fp32(op.of_tokens, {op.tokens, 1, op.hidden_size}).expand({-1, op.top_k, -1});
  const at::Tensor out = view_of(op.of_routed_tokens, {op.tokens * op.top_k, op.hidden_size});
  out.index_copy_(0, places_of(op), weighted(op, x).flatten(0, 1).to(out.scalar_type()));
  if (!is_present(spread.others)) return;
  view_of(spread.dots, at::kFloat, {op.tokens, op.top_k}, op.of_tokens)
      .copy_((x * by_token(op, spread.others)).sum(2));
}

void reference_combine_rows(const CombineRows& combine) {
  const RoutedRows& op = combine.rows;
  view_of(op.of_tokens, {op.tokens, op.hidden_size})
      .copy_(weighted(op, by_token(op, op.of_routed_tokens)).sum(1));
}

void reference_add_expert_terms(const AddExpertTerms& op) {
  const at::Tensor sums = view_of(op.sums, {op.experts, op.columns});
  const at::Tensor terms =
      view_of(op.terms, sums.sizes()).masked_fill(view_of(op.counts, {op.experts, 1}).eq(0), 0);
  op.adds ? sums.add_(terms) : sums.copy_(terms);
}

}  // namespace

void add_reference_ops_for_experts(Kernels& kernels) {
  kernels.route = reference_route;
  kernels.route_backward = reference_route_backward;
  kernels.sort_routed_tokens = reference_sort_routed_tokens;
  kernels.spread_rows = reference_spread_rows;
  kernels.combine_rows = reference_combine_rows;
  kernels.add_expert_terms = reference_add_expert_terms;
}

}  // namespace zerotrain
