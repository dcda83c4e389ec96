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
  longs(op.order).copy_(order);
  longs(op.places).copy_(order.argsort());
  const at::Tensor counts =
      sorted.new_zeros({op.experts}).index_add_(0, sorted, at::ones_like(sorted));
  view_of(op.counts, op.experts).copy_(counts);
  view_of(op.ends, at::kInt, op.experts, op.counts).copy_(counts.cumsum(0));
}

at::Tensor places_of(const RoutedRows& op) {
  return view_of(op.places, at::kLong, op.tokens * op.top_k, op.of_tokens);
}

void reference_spread_rows(const SpreadRows& spread) {
  const RoutedRows& op = spread.rows;
  const at::Tensor x =
      view_of(op.of_tokens, {op.tokens, 1, op.hidden_size}).expand({-1, op.top_k, -1});
  view_of(op.of_routed_tokens, {op.tokens * op.top_k, op.hidden_size})
      .index_copy_(0, places_of(op), x.flatten(0, 1));
}

at::Tensor order_of(const ActivateRouted& op) {
  return view_of(op.order, at::kLong, op.activation.rows, op.activation.x);
}

// [rows, 1]
at::Tensor weights_of_rows(const ActivateRouted& op) {
  return view_of(op.weights, at::kFloat, {op.activation.rows, 1}, op.activation.x)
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
  view_of(backward.d_weights, at::kFloat, activation.rows, activation.x)
      .index_copy_(0, order_of(op), (d_out * activated_in_fp32(activation)).sum(1));
  const at::Tensor d_activated = d_out * weights_of_rows(op);
  activation.out = array_of(d_activated);
  reference_kernels().activation_backward({activation, backward.d_x});
}

void reference_combine_rows(const CombineRows& combine) {
  const RoutedRows& op = combine.rows;
  const at::Tensor out = view_of(op.of_tokens, {op.tokens, op.hidden_size});
  const at::Tensor sums = as_fp32(op.of_routed_tokens, {op.tokens * op.top_k, op.hidden_size})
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
  kernels.spread_rows = reference_spread_rows;
  kernels.activate_routed = reference_activate_routed;
  kernels.activate_routed_backward = reference_activate_routed_backward;
  kernels.combine_rows = reference_combine_rows;
  kernels.add_expert_terms = reference_add_expert_terms;
}

}  // namespace zerotrain
