// A mixture of experts (MoE). Every tensor-parallel rank routes all the tokens, and holds a range
// of each expert's intermediate size.
#include <ATen/TensorOperators.h>

#include <cmath>

#include "core/text.h"
#include "kernels/embedding.h"
#include "models/metric_accumulators.h"
#include "models/parallel/collectives.h"
#include "models/sublayers/balancing.h"
#include "models/sublayers/expert_projection.h"
#include "models/sublayers/sublayer.h"

namespace zerotrain {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);
// With this many rows, an expert's matmuls take about thirty times as long as an H100 takes to copy
// its gradient.
constexpr int64_t kAmpleRows = 4096;
// Attention gets slower in a larger tile, since it then takes only some heads at a time.
constexpr int64_t kLargestTile = 32768;

using Side = ExpertProjection::Side;

Range local_range_of_experts(const MoeSpec& spec, TensorParallelPlan& plan,
                             const std::string& prefix) {
  const auto named = [&](std::string_view name) {
    return formatted("{}{}.{}", prefix, spec.module, name);
  };
  return plan.partitions({{{named(kExpertsInput)}, PartitionType::kColumn},
                          {{named(kExpertsOutput)}, PartitionType::kRow}})
             ? plan.local_range(spec.intermediate_size, "intermediate size of an expert")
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
        local_(local_range_of_experts(spec, blueprint.plan, prefix)),
        input_(blueprint, parameters, spec, prefix, Side::kInput, local_),
        output_(blueprint, parameters, spec, prefix, Side::kOutput, local_) {
    Linear::Spec router =
        replicated_linear(blueprint, prefix + spec.router, hidden_size_, spec.count, spec.bias);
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
    scales.shape.push_back(1);  // so that rows can be looked up in it
    expert_scales_ = parameters.add(std::move(scales));
  }

  bool is_token_wise() const override { return !balances_; }
  // The router's norm saves the residual stream for backward, so that must stay as it is.
  bool can_add_in_place() const override { return !is_tensor_parallel() && !router_norm_; }
  bool can_skip_result() const override { return true; }

  // Each tile or chunk moves the gradients of all experts, but multiplies only a few for a token.
  int64_t ample_tokens(bool gpu) const override {
    if (!gpu || input_.trained_size() == 0) return kAmpleTokens;
    return std::clamp(kAmpleRows * spec_.count / spec_.top_k, kAmpleTokens, kLargestTile);
  }

  at::Tensor operator()(const Tensors& weights, const SublayerInput& input,
                        const ForwardContext& context) const override {
    ProjectionInput x = input.normalized;
    if (x.values.size(0) == 0)
      return input.onto.sum.defined() ? input.onto.sum + x.values : x.values;
    RoutedTokens routed = route(weights, input, context);
    if (is_tensor_parallel()) {
      x.values = enter_tensor_parallel_region(x.values, context.tensor_group);
      routed.weights = enter_tensor_parallel_region(routed.weights, context.tensor_group);
    }
    const auto activated = [this, inner = gates_and_ups(weights, x, routed, context), routed,
                            &kernels = context.kernels] {
      return activate_and_weigh(kernels, inner, spec_.activation, routed);
    };
    ProjectionInput hidden{activated()};
    if (context.recompute_elementwise) hidden.rebuild = activated;
    at::Tensor sum =
        combine(context.kernels, output_(weights, hidden, routed.groups, input.onto.unread), routed,
                input.onto);
    if (const at::Tensor bias = output_.bias(weights); bias.defined()) {
      const at::Tensor by_expert = sum.new_zeros({sum.size(0), spec_.count})
                                       .scatter(1, routed.ids, routed.weights.to(sum.dtype()));
      sum = project({by_expert}, bias, {}, WeightLayout::kInOut, {sum, input.onto.unread});
    }
    if (!is_tensor_parallel() || input.onto.unread) return sum;
    return leave_tensor_parallel_region(sum, context.tensor_group);
  }

  // For each routed token it saves the activation's input and result. The scratch peaks at one of
  // the projections, where LibTorch's grouped matmul gives an adapter's term a tensor of its own.
  Cost cost(const PlannedBatch& batch) const override {
    const int64_t intermediate_size = local_.size();
    const bool saves = !batch.recompute_elementwise;
    const int64_t ranks = input_.adapter_rank() + output_.adapter_rank();
    const int64_t per_routed_token = (saves && output_.saves_input() ? 3 : 2) * intermediate_size +
                                     ranks + 32 / batch.element_bytes;
    const int64_t inputs =
        (saves && (input_.saves_input() || router_.saves_input()) ? 1 : 0) + (router_norm_ ? 1 : 0);
    const bool groups = batch.gpu && batch.element_bytes == 2;
    const int64_t backward =
        std::max((groups && ranks > 0 ? 2 : 1) * (hidden_size_ + intermediate_size),
                 (spec_.bias ? 4 : 3) * intermediate_size);
    // LibTorch's grouped matmul writes a weight's gradient to a temporary tensor.
    const int64_t gradient = groups ? 2 * input_.trained_size() : 0;
    Cost::AllReduces all_reduces;
    if (is_tensor_parallel()) {
      // Backward all-reduces the routing weights' gradient too.
      all_reduces = {batch.bytes_of(hidden_size_),
                     batch.bytes_of(hidden_size_) + batch.tokens * spec_.top_k * kFloatBytes};
    }
    const int64_t expert_flops = input_.flops_per_row() + output_.flops_per_row();
    return {
        .saved_bytes = batch.bytes_of(inputs * hidden_size_ + (spec_.bias ? 2 : 1) * spec_.count +
                                      spec_.top_k * per_routed_token),
        .scratch_bytes = batch.bytes_of(spec_.top_k * backward) + gradient,
        .output_bytes = balances_ ? 2 * spec_.count * batch.tokens * kFloatBytes : 0,
        .flops = batch.tokens * (router_.flops_per_token() + spec_.top_k * expert_flops),
        .all_reduces = all_reduces};
  }

 private:
  bool is_tensor_parallel() const { return local_.size() < spec_.intermediate_size; }

  // For each routed token, the gate's outputs and then the up projection's.
  at::Tensor gates_and_ups(const Tensors& weights, const ProjectionInput& x,
                           const RoutedTokens& routed, const ForwardContext& context) const {
    const at::Tensor y = input_(weights, spread(context.kernels, x, routed), routed.groups);
    if (const at::Tensor bias = input_.bias(weights); bias.defined())
      y.add_(
          look_up_rows(context.kernels, bias, routed.ids.flatten().index_select(0, routed.order)));
    return spec_.layout == WeightLayout::kInOut ? y.unflatten(1, {-1, 2}).mT().flatten(1) : y;
  }

  RoutedTokens route(const Tensors& weights, const SublayerInput& input,
                     const ForwardContext& context) const {
    const at::Tensor logits =
        router_norm_
            ? router_(weights, {(*router_norm_)(weights, input.hidden, {}, context).out}, context) /
                  std::sqrt(hidden_size_)
            : router_(weights, input.normalized, context);
    RoutedTokens routed = route_tokens(context.kernels, logits, spec_.top_k, spec_.renormalizes);
    if (balances_ && context.has_backward) add_routing(input.shared.routing, logits, routed.ids);
    accumulate(context, accumulators_, routed.groups.counts());
    if (expert_scales_) {
      routed.weights = routed.weights * look_up_rows(context.kernels, expert_scales_.in(weights),
                                                     routed.ids.flatten())
                                            .view_as(routed.ids);
    }
    return routed;
  }

  MoeSpec spec_;
  int64_t hidden_size_;
  bool balances_;  // it adds to the load-balancing loss
  Range accumulators_;
  Range local_;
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
