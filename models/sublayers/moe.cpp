// A mixture of experts. Every tensor-parallel rank routes, and has a part of each expert's width.
#include <ATen/TensorOperators.h>

#include <cmath>

#include "core/text.h"
#include "kernels/activation.h"
#include "kernels/embedding.h"
#include "models/metric_accumulators.h"
#include "models/parallel/collectives.h"
#include "models/sublayers/balancing.h"
#include "models/sublayers/expert_projection.h"
#include "models/sublayers/sublayer.h"

namespace zerotrain {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

using Side = ExpertProjection::Side;

Range share_of_experts(const MoeSpec& spec, TensorParallelPlan& plan, const std::string& prefix) {
  const auto named = [&](std::string_view name) {
    return formatted("{}{}.{}", prefix, spec.module, name);
  };
  return plan.splits(
             {{{named(kExpertsInput)}, Split::kColumn}, {{named(kExpertsOutput)}, Split::kRow}})
             ? plan.share(spec.intermediate_size, "width of an expert")
             : Range{0, spec.intermediate_size};
}

class Moe final : public Sublayer {
 public:
  Moe(const MoeSpec& spec, const Blueprint& blueprint, ParameterList& parameters,
      const std::string& prefix, Range accumulators)
      : spec_(spec),
        hidden_size_(blueprint.architecture.hidden_size),
        balances_(blueprint.architecture.balancing_weight > 0),
        accumulators_(accumulators),
        share_(share_of_experts(spec, blueprint.plan, prefix)),
        input_(blueprint, parameters, spec, prefix, Side::kInput, share_),
        output_(blueprint, parameters, spec, prefix, Side::kOutput, share_) {
    Linear::Spec router =
        unsplit(blueprint, prefix + spec.router, hidden_size_, spec.count, spec.bias);
    router.is_tunable = false;
    router_ = {blueprint, parameters, router};
    const Replication replicated = blueprint.plan.replicated();
    if (!spec.router_norm.empty()) {
      router_norm_.emplace(
          blueprint, parameters,
          Norm::Spec{prefix + spec.router_norm, hidden_size_, replicated, 0, /*suffix=*/""});
    }
    if (spec.expert_scales.empty()) return;
    Parameter scales = rows_of_tensor(blueprint, prefix + spec.expert_scales, {spec.count},
                                      {{0, spec.count}}, replicated, {.mean = 1});
    scales.shape.push_back(1);  // a table
    expert_scales_ = parameters.add(std::move(scales));
  }

  bool is_token_wise() const override { return !balances_; }

  at::Tensor operator()(const Tensors& weights, const SublayerInput& input,
                        const ForwardContext& context) const override {
    Features x = input.normalized;
    if (x.values.size(0) == 0) return x.values;
    RoutedTokens choices = choose(weights, input, context);
    const bool split = share_.size() < spec_.intermediate_size;
    if (split) {
      x.values = enter_tensor_parallel_region(x.values, context.tensor_group);
      choices.weights = enter_tensor_parallel_region(choices.weights, context.tensor_group);
    }
    at::Tensor inner = input_(weights, spread(context.kernels, x, choices), choices, context);
    if (spec_.layout == WeightLayout::kInOut) inner = inner.unflatten(1, {-1, 2}).mT().flatten(1);
    const auto activated = [this, inner, &kernels = context.kernels] {
      return activate(kernels, inner, spec_.activation, /*gated=*/true);
    };
    Features hidden{activated()};
    if (context.recompute_elementwise) hidden.rebuild = activated;
    const at::Tensor sum =
        combine(context.kernels, output_(weights, hidden, choices, context), choices);
    return split ? leave_tensor_parallel_region(sum, context.tensor_group) : sum;
  }

  // For each choice it keeps the activation's input and result, and the expert's result. Backward
  // takes the most at the last of those, or else at the first projection.
  Cost cost(const PlannedBatch& batch) const override {
    const int64_t width = share_.size();
    const bool keeps = !batch.recompute_elementwise;
    const int64_t ranks = input_.adapter_rank() + output_.adapter_rank();
    const int64_t of_choice = (keeps && output_.keeps_input() ? 3 : 2) * width + hidden_size_ +
                              ranks + 32 / batch.element_bytes;
    const int64_t inputs =
        (keeps && (input_.keeps_input() || router_.keeps_input()) ? 1 : 0) + (router_norm_ ? 1 : 0);
    const int64_t backward = std::max((ranks > 0    ? 3
                                       : spec_.bias ? 2
                                                    : 1) *
                                          hidden_size_,
                                      2 * width);
    // A grouped product gives a weight's gradient a tensor of its own.
    const int64_t gradient = batch.gpu && batch.element_bytes == 2 ? 2 * input_.trained_size() : 0;
    Cost::AllReduces all_reduces;
    if (share_.size() <
        spec_.intermediate_size) {  // backward sums the routing weights' gradient too
      all_reduces = {batch.bytes_of(hidden_size_),
                     batch.bytes_of(hidden_size_) + batch.tokens * spec_.top_k * kFloatBytes};
    }
    const int64_t expert_flops = input_.flops_per_row() + output_.flops_per_row();
    return {.saved_bytes =
                batch.bytes_of(inputs * hidden_size_ + spec_.count + spec_.top_k * of_choice),
            .scratch_bytes = batch.bytes_of(spec_.top_k * backward) + gradient,
            .output_bytes = balances_ ? 2 * spec_.count * batch.tokens * kFloatBytes : 0,
            .flops = batch.tokens * (router_.flops_per_token() + spec_.top_k * expert_flops),
            .all_reduces = all_reduces};
  }

 private:
  RoutedTokens choose(const Tensors& weights, const SublayerInput& input,
                      const ForwardContext& context) const {
    const at::Tensor logits =
        router_norm_
            ? router_(weights, {(*router_norm_)(weights, input.hidden, {}, context).out}, context) /
                  std::sqrt(hidden_size_)
            : router_(weights, input.normalized, context);
    RoutedTokens choices = route_tokens(context.kernels, logits, spec_.top_k, spec_.renormalizes);
    if (balances_ && context.has_backward) add_routing(input.shared.routing, logits, choices.ids);
    accumulate(context, accumulators_, choices.groups.counts());
    if (expert_scales_) {
      choices.weights = choices.weights * look_up_rows(context.kernels, expert_scales_.in(weights),
                                                       choices.ids.flatten())
                                              .view_as(choices.ids);
    }
    return choices;
  }

  MoeSpec spec_;
  int64_t hidden_size_;
  bool balances_;  // it adds to the load-balancing loss
  Range accumulators_;
  Range share_;
  ExpertProjection input_;
  ExpertProjection output_;
  Linear router_;
  std::optional<Norm> router_norm_;
  ParameterList::Handle expert_scales_;
};

}  // namespace

std::unique_ptr<Sublayer> make_sublayer(const MoeSpec& spec, const SublayerSite& site) {
  return std::make_unique<Moe>(spec, site.blueprint, site.parameters, site.prefix(),
                               load_accumulators(spec.count, site.layer));
}

}  // namespace zerotrain
