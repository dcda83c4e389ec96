#include "kernels/experts/routing.h"

#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/experts/ops.h"

namespace zerotrain {
namespace {

RoutedRows rows_between(const at::Tensor& of_tokens, const at::Tensor& of_routed_tokens,
                        const at::Tensor& places, const at::Tensor& weights = {}) {
  return {places.size(0),
          places.size(1),
          of_tokens.size(1),
          places.data_ptr<int64_t>(),
          weights.defined() ? weights.data_ptr<float>() : nullptr,
          array_of(of_tokens),
          array_of(of_routed_tokens)};
}

at::Tensor copies_for(const Kernels& kernels, const at::Tensor& x, const at::Tensor& places) {
  const at::Tensor copies = x.new_empty({places.numel(), x.size(1)});
  kernels.spread_rows({rows_between(x.contiguous(), copies, places)});
  return copies;
}

at::Tensor sums_of(const Kernels& kernels, const at::Tensor& rows, const at::Tensor& places,
                   const at::Tensor& weights = {}) {
  const at::Tensor sums = rows.new_empty({places.size(0), rows.size(1)});
  kernels.combine_rows({rows_between(sums, rows.contiguous(), places, weights)});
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

  const at::Tensor places = ids.new_empty(ids.sizes());
  const at::Tensor sorted_ids = ids.new_empty({ids.numel()});
  const at::Tensor ends = ids.new_empty({experts}, at::kInt);
  const at::Tensor counts = ids.new_empty({experts}, at::kFloat);
  kernels.sort_routed_tokens({ids.numel(), experts, ids.data_ptr<int64_t>(),
                              places.data_ptr<int64_t>(), sorted_ids.data_ptr<int64_t>(),
                              ends.data_ptr<int32_t>(), array_of(counts)});
  return {ids, routed[0], places, sorted_ids, Groups(kernels, ends, counts)};
}

ProjectionInput spread(const Kernels& kernels, const ProjectionInput& x,
                       const RoutedTokens& routed_tokens) {
  const at::Tensor places = routed_tokens.places;
  const Tensors copies = record({x.values}, [&]() -> Recorded {
    return {{copies_for(kernels, x.values, places)}, [=](const Tensors& gradients) -> Tensors {
              return {sums_of(kernels, gradients[0], places)};
            }};
  });
  return {copies[0],
          [=, input = x.kept_for(places)] { return copies_for(kernels, input(), places); }};
}

at::Tensor combine(const Kernels& kernels, const at::Tensor& rows,
                   const RoutedTokens& routed_tokens) {
  const auto backward = [=, places = routed_tokens.places,
                         weights = routed_tokens.weights](const Tensors& gradients) -> Tensors {
    const at::Tensor d_rows = rows.new_empty(rows.sizes());
    const at::Tensor d_weights = weights.new_empty(weights.sizes());
    kernels.spread_rows({rows_between(gradients[0].contiguous(), d_rows, places, weights),
                         array_of(rows), d_weights.data_ptr<float>()});
    return {d_rows, d_weights};
  };
  return record({rows, routed_tokens.weights}, [&]() -> Recorded {
    return {{sums_of(kernels, rows, routed_tokens.places, routed_tokens.weights)}, backward};
  })[0];
}

}  // namespace zerotrain
