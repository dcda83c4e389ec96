// A mixture of experts. Every tensor-parallel rank routes, and has a part of each expert's width.
#include <ATen/TensorOperators.h>

#include <cmath>

#include "core/text.h"
#include "kernels/activation.h"
#include "kernels/embedding.h"
#include "models/feed_forward/balancing.h"
#include "models/feed_forward/expert_projection.h"
#include "models/feed_forward/feed_forward.h"
#include "models/tallies.h"
#include "models/tensor_parallel.h"

namespace zerotrain {
namespace {

using Side = ExpertProjection::Side;

Range share_of_experts(const ExpertsSpec& spec, SplitPlan& plan, const std::string& prefix) {
  const auto named = [&](std::string_view name) {
    return formatted("{}{}.{}", prefix, spec.module, name);
  };
  return plan.splits(
             {{{named(kExpertsInput)}, Split::kColumn}, {{named(kExpertsOutput)}, Split::kRow}})
             ? plan.share(spec.width, "width of an expert")
             : Range{0, spec.width};
}

class Experts final : public FeedForward {
 public:
  Experts(const ExpertsSpec& spec, const Blueprint& blueprint, ParameterList& parameters,
          const std::string& prefix, Range tallies)
      : spec_(spec),
        outer_width_(blueprint.architecture.width),
        tallies_(tallies),
        share_(share_of_experts(spec, blueprint.plan, prefix)),
        input_(blueprint, parameters, spec, prefix, Side::kInput, share_),
        output_(blueprint, parameters, spec, prefix, Side::kOutput, share_) {
    Linear::Spec router =
        unsplit(blueprint, prefix + spec.router, outer_width_, spec.count, spec.bias);
    router.is_tunable = false;
    router_ = {blueprint, parameters, router};
    const Replication replicated = blueprint.plan.replicated();
    if (!spec.router_norm.empty()) {
      router_norm_.emplace(
          blueprint, parameters,
          Norm::Spec{prefix + spec.router_norm, outer_width_, replicated, 0, /*suffix=*/""});
    }
    if (spec.expert_scales.empty()) return;
    Parameter scales = rows_of_tensor(blueprint, prefix + spec.expert_scales, {spec.count},
                                      {{0, spec.count}}, replicated, {.mean = 1});
    scales.shape.push_back(1);  // a table
    expert_scales_ = parameters.add(std::move(scales));
  }

  at::Tensor operator()(const Tensors& weights, const FeedForwardInput& input,
                        const BlockContext& context) const override {
    Features x = input.normalized;
    if (x.values.size(0) == 0) return x.values;
    Choices choices = choose(weights, input, context);
    const bool split = share_.size() < spec_.width;
    if (split) {
      x.values = enter_split_region(x.values, context.tensor_group);
      choices.weights = enter_split_region(choices.weights, context.tensor_group);
    }
    at::Tensor inner = input_(weights, spread(context.kernels, x, choices), choices, context);
    if (spec_.layout == WeightLayout::kInOut) inner = inner.unflatten(1, {-1, 2}).mT().flatten(1);
    const auto activated = [this, inner, &context] {
      return activate(context.kernels, inner, spec_.activation, /*gated=*/true);
    };
    Features hidden{activated()};
    if (context.recompute_elementwise) hidden.rebuild = activated;
    const at::Tensor sum =
        combine(context.kernels, output_(weights, hidden, choices, context), choices);
    return split ? leave_split_region(sum, context.tensor_group) : sum;
  }

  // For each choice it keeps the activation's input and result, and the expert's result. Backward
  // takes the most at the last of those, or else at the first projection.
  SublayerBytes bytes(const PlannedBatch& batch) const override {
    const int64_t width = share_.size();
    const bool keeps = !batch.recompute_elementwise;
    const int64_t ranks = input_.adapter_rank() + output_.adapter_rank();
    const int64_t of_choice = (keeps && output_.keeps_input() ? 3 : 2) * width + outer_width_ +
                              ranks + 32 / batch.element_bytes;
    const int64_t inputs =
        (keeps && (input_.keeps_input() || router_.keeps_input()) ? 1 : 0) + (router_norm_ ? 1 : 0);
    const int64_t backward = std::max((ranks > 0    ? 3
                                       : spec_.bias ? 2
                                                    : 1) *
                                          outer_width_,
                                      2 * width);
    // A grouped product gives a weight's gradient a tensor of its own.
    const int64_t gradient = batch.gpu && batch.element_bytes == 2 ? 2 * input_.trained_size() : 0;
    return {batch.bytes_of(inputs * outer_width_ + spec_.count + spec_.chosen * of_choice),
            batch.bytes_of(spec_.chosen * backward) + gradient};
  }

 private:
  Choices choose(const Tensors& weights, const FeedForwardInput& input,
                 const BlockContext& context) const {
    const at::Tensor logits =
        router_norm_ ? router_(weights, {(*router_norm_)(weights, input.residual, {}, context).out},
                               context) /
                           std::sqrt(outer_width_)
                     : router_(weights, input.normalized, context);
    Choices choices = choose_experts(context.kernels, logits, spec_.chosen, spec_.renormalizes);
    if (input.routing != nullptr) add_routing(*input.routing, logits, choices.ids);
    add_to_tallies(context, tallies_, choices.groups.counts());
    if (expert_scales_) {
      choices.weights = choices.weights * look_up_rows(context.kernels, expert_scales_.in(weights),
                                                       choices.ids.flatten())
                                              .view_as(choices.ids);
    }
    return choices;
  }

  ExpertsSpec spec_;
  int64_t outer_width_;
  Range tallies_;
  Range share_;
  ExpertProjection input_;
  ExpertProjection output_;
  Linear router_;
  std::optional<Norm> router_norm_;
  ParameterList::Handle expert_scales_;
};

}  // namespace

std::unique_ptr<FeedForward> make_feed_forward(const ExpertsSpec& spec, const Blueprint& blueprint,
                                               ParameterList& parameters, int64_t layer) {
  return std::make_unique<Experts>(spec, blueprint, parameters,
                                   blueprint.architecture.names.of_layer(layer),
                                   load_tallies(spec, layer));
}

}  // namespace zerotrain
