#include "kernels/experts/routing.h"

#include <cmath>

#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/experts/ops.h"

namespace zerotrain {
namespace {

RoutedRows rows_between(const at::Tensor& of_tokens, const at::Tensor& of_routed_tokens,
                        const at::Tensor& places) {
  return {places.size(0),
          places.size(1),
          of_routed_tokens.size(0),
          of_tokens.size(1),
          places.data_ptr<int64_t>(),
          array_of(of_tokens),
          array_of(of_routed_tokens)};
}

at::Tensor copies_for(const Kernels& kernels, const at::Tensor& x, const at::Tensor& places,
                      int64_t rows) {
  const at::Tensor copies = x.new_empty({rows, x.size(1)});
  if (rows > 0) kernels.spread_rows({rows_between(x.contiguous(), copies, places)});
  return copies;
}

at::Tensor sums_of(const Kernels& kernels, const at::Tensor& rows, const at::Tensor& places) {
  const at::Tensor sums = rows.new_empty({places.size(0), rows.size(1)});
  if (sums.numel() > 0) kernels.combine_rows({rows_between(sums, rows.contiguous(), places)});
  return sums;
}

}  // namespace

RoutedTokens route_tokens(const Kernels& kernels, const at::Tensor& logits, int64_t top_k,
                          bool renormalizes) {
  const int64_t experts = logits.size(1);
  const at::Tensor ids = logits.new_empty({logits.size(0), top_k}, at::kLong);
  const Tensors routed = record({logits}, [&]() -> Recorded {
    const at::Tensor weights = ids.new_empty(ids.sizes(), at::kFloat);
    const auto routing = [=, input = logits.contiguous(), kept = weights.detach()] {
      return Routing{ids.size(0),           experts,         top_k,
                     renormalizes,          array_of(input), ids.data_ptr<int64_t>(),
                     kept.data_ptr<float>()};
    };
    kernels.route(routing());
    return {{weights}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor d_weights = gradients[0].contiguous();
              const at::Tensor d_logits = logits.new_empty(logits.sizes());
              kernels.route_backward({routing(), d_weights.data_ptr<float>(), array_of(d_logits)});
              return {d_logits};
            }};
  });
  return sorted_by_expert(kernels, ids, routed[0], {0, experts}, ids.numel());
}

// The scores are few beside the experts' work, so only the choice among them has a kernel of ours.
RoutedTokens route_by_sigmoid(const Kernels& kernels, const at::Tensor& logits,
                              const at::Tensor& bias, int64_t top_k, bool renormalizes,
                              const SigmoidRouting& routing) {
  const at::Tensor ranked = logits.detach().to(at::kFloat).sigmoid();
  if (bias.defined()) ranked.add_(bias);
  if (routing.top_groups < routing.groups) {
    const at::Tensor by_group = ranked.unflatten(1, {routing.groups, -1});
    const at::Tensor of_groups = std::get<0>(by_group.topk(2, 2)).sum(2);
    const at::Tensor best = std::get<1>(of_groups.topk(routing.top_groups, 1));
    by_group.add_(of_groups.fill_(-INFINITY).scatter_(1, best, 0).unsqueeze(2));
  }
  RoutedTokens routed = route_tokens(kernels, ranked, top_k, /*renormalizes=*/true);
  const at::Tensor scores = logits.gather(1, routed.ids).to(at::kFloat).sigmoid();
  routed.weights = renormalizes ? scores.div(scores.sum(1, /*keepdim=*/true).add(1e-20)) : scores;
  if (routing.scale != 1) routed.weights = routed.weights.mul(routing.scale);
  return routed;
}

RoutedTokens sorted_by_expert(const Kernels& kernels, const at::Tensor& ids,
                              const at::Tensor& weights, Range experts, int64_t rows) {
  const at::Tensor places = ids.new_empty(ids.sizes());
  const at::Tensor order = ids.new_empty({rows});
  const at::Tensor ends = ids.new_empty({experts.size()}, at::kInt);
  const at::Tensor counts = ids.new_empty({experts.size()}, at::kFloat);
  const at::Tensor scratch = ids.new_empty({kSortSegments, experts.size()}, at::kInt);
  if (rows > 0)
    kernels.sort_routed_tokens({ids.numel(), rows, experts.begin, experts.size(),
                                ids.data_ptr<int64_t>(), places.data_ptr<int64_t>(),
                                order.data_ptr<int64_t>(), ends.data_ptr<int32_t>(),
                                array_of(counts), scratch.data_ptr<int32_t>()});
  return {ids, weights, places, order, Groups(kernels, ends, counts)};
}

ProjectionInput spread(const Kernels& kernels, const ProjectionInput& x,
                       const RoutedTokens& routed_tokens) {
  const at::Tensor places = routed_tokens.places;
  const int64_t rows = routed_tokens.order.size(0);
  const Tensors copies = record({x.values}, [&]() -> Recorded {
    return {{copies_for(kernels, x.values, places, rows)},
            [=](const Tensors& gradients) -> Tensors {
              return {sums_of(kernels, gradients[0], places)};
            }};
  });
  return {copies[0],
          [=, input = x.kept_for(places)] { return copies_for(kernels, input(), places, rows); }};
}

at::Tensor activate_and_weigh(const Kernels& kernels, const at::Tensor& x, Activation function,
                              bool gated, const RoutedTokens& routed_tokens) {
  return record({x, routed_tokens.weights}, [&]() -> Recorded {
    const at::Tensor input = x.contiguous();
    const at::Tensor weights = routed_tokens.weights.contiguous();
    const auto operation = [=, order = routed_tokens.order](const at::Tensor& out) {
      return ActivateRouted{
          {out.size(0), out.size(1), function, gated, array_of(input), array_of(out)},
          weights.numel(),
          order.data_ptr<int64_t>(),
          weights.data_ptr<float>()};
    };
    const at::Tensor out = x.new_empty({x.size(0), x.size(1) / (gated ? 2 : 1)});
    kernels.activate_routed(operation(out));
    return {{out}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor d_out = gradients[0].contiguous();
              const at::Tensor d_x = input.new_empty(input.sizes());
              const at::Tensor d_weights = weights.new_empty(weights.sizes());
              if (input.size(0) < weights.numel()) d_weights.zero_();
              kernels.activate_routed_backward(
                  {operation(d_out), array_of(d_x), d_weights.data_ptr<float>()});
              return {d_x, d_weights};
            }};
  })[0];
}

at::Tensor combine(const Kernels& kernels, const at::Tensor& rows,
                   const RoutedTokens& routed_tokens, const Onto& onto) {
  const at::Tensor places = routed_tokens.places;
  const auto backward = [=, count = rows.size(0)](const Tensors& gradients) -> Tensors {
    return {copies_for(kernels, gradients[0], places, count), gradients[0]};
  };
  return record({rows, onto.sum}, [&]() -> Recorded {
    const bool adds = onto.sum.defined();
    const at::Tensor sum =
        adds ? onto.sum.detach() : rows.new_empty({places.size(0), rows.size(1)});
    if (!onto.unread && sum.numel() > 0)
      kernels.combine_rows({rows_between(sum, rows, places), adds});
    return {{sum}, backward};
  })[0];
}

}  // namespace zerotrain
