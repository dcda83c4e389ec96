#include "kernels/experts/reference_ops.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "core/slice.h"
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
  const auto longs = [&](const int64_t* data, int64_t count) {
    return view_of(data, at::kLong, count, op.counts);
  };
  const at::Tensor ids = longs(op.ids, op.routed_tokens) - op.first_expert;
  const at::Tensor is_elsewhere = ids.lt(0).logical_or(ids.ge(op.experts));
  const auto [sorted, order] =
      ids.masked_fill(is_elsewhere, op.experts).sort(/*stable=*/true, 0, /*descending=*/false);
  longs(op.order, op.rows).copy_(order.slice(0, 0, op.rows));
  longs(op.places, op.routed_tokens).copy_(order.argsort().masked_fill(is_elsewhere, kElsewhere));
  const at::Tensor counts = sorted.new_zeros({op.experts + 1})
                                .index_add_(0, sorted, at::ones_like(sorted))
                                .slice(0, 0, op.experts);
  view_of(op.counts, op.experts).copy_(counts);
  view_of(op.ends, at::kInt, op.experts, op.counts).copy_(counts.cumsum(0));
}

void reference_find_ranks(const FindRanks& op) {
  const at::Tensor ids = view_of(op.ids, at::kLong, {op.tokens, op.top_k}, op.counts);
  const at::Tensor destinations =
      view_of(op.destinations, at::kLong, {op.tokens, op.ranks}, op.counts);
  Tensors of_ranks;
  for (int64_t rank = 0; rank < op.ranks; ++rank) {
    const Range held = even_share(op.experts, op.ranks, rank);
    const at::Tensor routed = ids.ge(held.begin).logical_and(ids.lt(held.end)).sum(1);
    destinations.select(1, rank).fill_(rank).masked_fill_(routed.eq(0), kElsewhere);
    of_ranks.push_back(at::stack({routed.clamp_max(1), routed}, 1));
  }
  Tensors segments = at::stack(of_ranks, 1).tensor_split(op.segments);
  for (at::Tensor& segment : segments) segment = segment.sum(0);
  view_of(op.counts, {op.segments, op.ranks, 2}).copy_(at::stack(segments));
}

// A routed token that has no row is given one past the last.
at::Tensor places_of(const RoutedRows& op) {
  const at::Tensor places = view_of(op.places, at::kLong, op.tokens * op.top_k, op.of_tokens);
  return places.masked_fill(places.eq(kElsewhere), op.rows);
}

void reference_spread_rows(const SpreadRows& spread) {
  const RoutedRows& op = spread.rows;
  const at::Tensor x =
      view_of(op.of_tokens, {op.tokens, 1, op.hidden_size}).expand({-1, op.top_k, -1});
  view_of(op.of_routed_tokens, {op.rows, op.hidden_size})
      .copy_(x.new_empty({op.rows + 1, op.hidden_size})
                 .index_copy_(0, places_of(op), x.flatten(0, 1))
                 .slice(0, 0, op.rows));
}

at::Tensor order_of(const ActivateRouted& op) {
  return view_of(op.order, at::kLong, op.activation.rows, op.activation.x);
}

// [rows, 1]
at::Tensor weights_of_rows(const ActivateRouted& op) {
  return view_of(op.weights, at::kFloat, {op.routed_tokens, 1}, op.activation.x)
      .index_select(0, order_of(op));
}

at::Tensor activated_in_fp32(ActivationForward op) {
  const at::Tensor out =
      view_of(op.out, {op.rows, op.columns}).new_empty({op.rows, op.columns}, at::kFloat);
  op.out = array_of(out);
  reference_kernels().activation_forward(op);
  return out;
}

void reference_activate_routed(const ActivateRouted& op) {
  const at::Tensor activated = activated_in_fp32(op.activation);
  view_of(op.activation.out, activated.sizes()).copy_(activated * weights_of_rows(op));
}

void reference_activate_routed_backward(const ActivateRoutedBackward& backward) {
  const ActivateRouted& op = backward.forward;
  ActivationForward activation = op.activation;
  const at::Tensor d_out = as_fp32(activation.out, {activation.rows, activation.columns});
  view_of(backward.d_weights, at::kFloat, op.routed_tokens, activation.x)
      .index_copy_(0, order_of(op), (d_out * activated_in_fp32(activation)).sum(1));
  const at::Tensor d_activated = d_out * weights_of_rows(op);
  activation.out = array_of(d_activated);
  reference_kernels().activation_backward({activation, backward.d_x});
}

void reference_combine_rows(const CombineRows& combine) {
  const RoutedRows& op = combine.rows;
  const at::Tensor out = view_of(op.of_tokens, {op.tokens, op.hidden_size});
  const at::Tensor rows = as_fp32(op.of_routed_tokens, {op.rows, op.hidden_size});
  const at::Tensor sums = at::constant_pad_nd(rows, {0, 0, 0, 1})
                              .index_select(0, places_of(op))
                              .view({op.tokens, op.top_k, op.hidden_size})
                              .sum(1);
  out.copy_(combine.adds ? sums + out : sums);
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
  kernels.find_ranks = reference_find_ranks;
  kernels.spread_rows = reference_spread_rows;
  kernels.activate_routed = reference_activate_routed;
  kernels.activate_routed_backward = reference_activate_routed_backward;
  kernels.combine_rows = reference_combine_rows;
  kernels.add_expert_terms = reference_add_expert_terms;
}

}  // namespace zerotrain
