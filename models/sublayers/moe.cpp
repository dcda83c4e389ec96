// A mixture of experts (MoE). Every tensor-parallel rank routes all the tokens, and holds a range
// of each expert's intermediate size. Every expert-parallel rank holds some of the experts.
#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include <cmath>

#include "core/text.h"
#include "kernels/embedding.h"
#include "models/metric_accumulators.h"
#include "models/parallel/collectives.h"
#include "models/parallel/expert_exchange.h"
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
  return plan.partitions({{{named(spec.input_tensor())}, PartitionType::kColumn},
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
        exchange_(spec.count, spec.top_k, blueprint.position),
        input_(blueprint, parameters, spec, prefix, Side::kInput, exchange_.own_experts(), local_),
        output_(blueprint, parameters, spec, prefix, Side::kOutput, exchange_.own_experts(),
                local_) {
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
    const auto& buffers = blueprint.architecture.buffers;
    if (const auto bias = buffers.find(prefix + spec.choice_bias); bias != buffers.end())
      choice_bias_ = at::tensor(at::ArrayRef(bias->second));
    if (spec.expert_scales.empty()) return;
    Parameter scales = rows_of_tensor(blueprint, prefix + spec.expert_scales, {spec.count},
                                      {{0, spec.count}}, replicated, {.mean = 1});
    scales.shape.push_back(1);  // so that rows can be looked up in it
    expert_scales_ = parameters.add(std::move(scales));
  }

  // Expert-parallel ranks have different numbers of tokens, so they must agree on their chunks.
  bool is_token_wise() const override { return !balances_ && !is_expert_parallel(); }
  // The router's norm saves the residual stream for backward, so that must stay as it is.
  bool can_add_in_place() const override {
    return !is_tensor_parallel() && !is_expert_parallel() && !router_norm_;
  }
  bool can_skip_result() const override { return true; }

  // Each tile or chunk moves the gradients of all experts, but multiplies only a few for a token.
  int64_t ample_tokens(bool gpu) const override {
    if (!gpu || input_.trained_size() == 0) return kAmpleTokens;
    return std::clamp(kAmpleRows * exchange_.most_experts() / spec_.top_k, kAmpleTokens,
                      kLargestTile);
  }

  at::Tensor operator()(const Tensors& weights, const SublayerInput& input,
                        const ForwardContext& context) const override {
    ProjectionInput x = input.normalized;
    if (x.values.size(0) == 0)
      return input.onto.sum.defined() ? input.onto.sum + x.values : x.values;
    RoutedTokens routed = route(weights, input, context);
    if (is_tensor_parallel()) {
      x.values = enter_parallel_region(x.values, context.mesh.tensor());
      routed.weights = enter_parallel_region(routed.weights, context.mesh.tensor());
    }
    const at::Tensor sum =
        is_expert_parallel()
            ? through_all_ranks(weights, x, routed, input.onto.unread, context)
            : through_own_experts(weights, x, routed, input.onto, ExpertContext(context));
    if (!is_tensor_parallel() || input.onto.unread) return sum;
    return leave_parallel_region(sum, context.mesh.tensor());
  }

  Cost cost(const PlannedBatch& batch) const override {
    const bool saves_input =
        !batch.recompute_elementwise &&
        (router_.saves_input() || (input_.saves_input() && !is_expert_parallel()));
    Cost total = is_expert_parallel() ? cost_through_all_ranks(batch)
                                      : cost_of_own_experts(batch, batch.tokens * spec_.top_k);
    total.saved_bytes +=
        batch.bytes_of(((saves_input ? 1 : 0) + (router_norm_ ? 1 : 0)) * hidden_size_ +
                       (spec_.bias ? 2 : 1) * spec_.count);
    total.output_bytes = balances_ ? 2 * spec_.count * batch.tokens * kFloatBytes : 0;
    total.flops = batch.tokens * (router_.flops_per_token() +
                                  spec_.top_k * (input_.flops_per_row() + output_.flops_per_row()));
    total.operations.add(router_.operations(), batch.tokens);
    if (spec_.sigmoid) {
      const int64_t scores = batch.tokens * spec_.count * kFloatBytes;
      total.saved_bytes += 3 * batch.tokens * spec_.top_k * kFloatBytes;
      total.operations.add(Operations::Elementwise{8 * scores, scores, 12});
    }
    if (is_tensor_parallel()) {
      // Backward all-reduces the routing weights' gradient too.
      total.all_reduces = {batch.bytes_of(hidden_size_),
                           batch.bytes_of(hidden_size_) + batch.tokens * spec_.top_k * kFloatBytes};
    }
    return total;
  }

 private:
  // What the experts need of a ForwardContext, which a closure for backward can keep.
  struct ExpertContext {
    explicit ExpertContext(const ForwardContext& context)
        : kernels(context.kernels),
          recompute_elementwise(context.recompute_elementwise),
          adapts(!context.batch.without_adapters) {}

    const Kernels& kernels;
    bool recompute_elementwise;
    bool adapts;
  };

  bool is_tensor_parallel() const { return local_.size() < spec_.intermediate_size; }
  bool is_expert_parallel() const { return exchange_.ranks() > 1; }

  int64_t round_tokens(int64_t tokens, bool recomputes, bool gpu) const {
    return recomputes ? chunk_tokens(tokens, gpu) : tokens;
  }

  at::Tensor through_all_ranks(const Tensors& weights, const ProjectionInput& x,
                               const RoutedTokens& routed, bool unread,
                               const ForwardContext& context) const {
    const auto run = [this, weights, kept = ExpertContext(context)](
                         const ProjectionInput& rows, const RoutedTokens& own, bool skips_result) {
      return through_own_experts(weights, rows, own, {.unread = skips_result}, kept);
    };
    const auto at_once = [this, recomputes = context.recompute_block, gpu = x.values.is_cuda()](
                             int64_t tokens) { return round_tokens(tokens, recomputes, gpu); };
    return exchange_(x.values, routed, {run, weights, at_once, unread}, context);
  }

  at::Tensor through_own_experts(const Tensors& weights, const ProjectionInput& x,
                                 const RoutedTokens& routed, const Onto& onto,
                                 ExpertContext context) const {
    const auto activated = [this, inner = gates_and_ups(weights, x, routed, context), routed,
                            &kernels = context.kernels] {
      return activate_and_weigh(kernels, inner, spec_.activation, spec_.gated, routed);
    };
    ProjectionInput hidden{activated()};
    if (context.recompute_elementwise) hidden.rebuild = activated;
    at::Tensor sum =
        combine(context.kernels,
                output_(weights, hidden, routed.groups, context.adapts, onto.unread), routed, onto);
    const at::Tensor bias = output_.bias(weights);
    if (!bias.defined()) return sum;
    const at::Tensor by_expert = sum.new_zeros({sum.size(0), spec_.count})
                                     .scatter(1, routed.ids, routed.weights.to(sum.dtype()))
                                     .narrow(1, exchange_.own_experts().begin, bias.size(0))
                                     .contiguous();
    return project({by_expert}, bias, {}, WeightLayout::kInOut, {sum, onto.unread});
  }

  // For each routed token, the gate's outputs, if there is a gate, and then the up projection's.
  at::Tensor gates_and_ups(const Tensors& weights, const ProjectionInput& x,
                           const RoutedTokens& routed, ExpertContext context) const {
    const Kernels& kernels = context.kernels;
    const at::Tensor y = input_(weights, spread(kernels, x, routed), routed.groups, context.adapts);
    if (const at::Tensor bias = input_.bias(weights); bias.defined()) {
      const at::Tensor experts = routed.ids.flatten().index_select(0, routed.order);
      y.add_(look_up_rows(kernels, bias, experts - exchange_.own_experts().begin));
    }
    return spec_.interleaved ? y.unflatten(1, {-1, 2}).mT().flatten(1) : y;
  }

  // For each of `rows` routed tokens it saves the activation's input and result. The scratch peaks
  // at one of the projections, where LibTorch's grouped matmul gives an adapter's term a tensor of
  // its own.
  Cost cost_of_own_experts(const PlannedBatch& batch, int64_t rows) const {
    const int64_t intermediate_size = local_.size();
    const int64_t inner = (spec_.gated ? 2 : 1) * intermediate_size;
    const int64_t row_bytes = rows * batch.element_bytes;
    const int64_t ranks = input_.adapter_rank() + output_.adapter_rank();
    const int64_t saved =
        inner + (!batch.recompute_elementwise && output_.saves_input() ? intermediate_size : 0) +
        ranks + 32 / batch.element_bytes;
    const bool groups = batch.gpu && batch.element_bytes == 2;
    // The saved tensors have been freed by the time of the first projection's backward.
    const int64_t with_term =
        std::max(inner + (batch.recompute_elementwise ? intermediate_size : 0), hidden_size_);
    const int64_t backward =
        std::max(hidden_size_ + (groups && ranks > 0 ? with_term : intermediate_size),
                 inner + (spec_.bias ? 2 : 1) * intermediate_size);
    // LibTorch's grouped matmul writes a weight's gradient to a temporary tensor.
    const int64_t gradient = groups ? 2 * input_.trained_size() : 0;
    Operations operations{
        .elementwise = {row_bytes * (2 * hidden_size_ + inner + intermediate_size),
                        row_bytes * (3 * hidden_size_ + 2 * inner + intermediate_size), 6}};
    operations.add(input_.operations(), rows).add(output_.operations(), rows, /*unread=*/true);
    return {.saved_bytes = row_bytes * saved,
            .scratch_bytes = row_bytes * backward + gradient,
            .operations = operations};
  }

  // The memory is that of a round at its limit, and the rest is that of even routing.
  Cost cost_through_all_ranks(const PlannedBatch& batch) const {
    const int64_t ranks = exchange_.ranks();
    const int64_t tokens = round_tokens(batch.tokens, batch.recompute_block, batch.gpu);
    const int64_t limit = exchange_.load_limit(tokens);
    const int64_t row_bytes = hidden_size_ * batch.element_bytes;
    const int64_t choice_bytes = 2 * spec_.top_k * kFloatBytes;
    const int64_t received = std::min(limit, ranks * batch.tokens);
    const Cost of_round = cost_of_own_experts(batch, limit);
    const int64_t saved = of_round.saved_bytes +
                          batch.tokens * ranks * 2 * int64_t{sizeof(int64_t)} +
                          received * ((input_.saves_input() ? row_bytes : 0) + 3 * choice_bytes);
    const int64_t scratch = of_round.scratch_bytes + received * row_bytes;

    const auto sent =
        static_cast<int64_t>(exchange_.ranks_of_a_token() * static_cast<double>(batch.tokens));
    const int64_t exchanged = sent * (2 * row_bytes + choice_bytes);
    Operations operations =
        cost_of_own_experts(batch, exchange_.even_load(batch.tokens)).operations;
    operations.add(Operations::Elementwise{2 * exchanged, 2 * exchanged, 16});
    const bool has_rounds = tokens < batch.tokens;
    return {.saved_bytes = has_rounds ? 0 : saved,
            .scratch_bytes = scratch + (has_rounds ? saved + batch.tokens * row_bytes : 0),
            .expert_exchanges = {exchanged, exchanged, sent * row_bytes},
            .operations = operations};
  }

  RoutedTokens route(const Tensors& weights, const SublayerInput& input,
                     const ForwardContext& context) const {
    const at::Tensor logits =
        router_norm_
            ? router_(weights, {(*router_norm_)(weights, input.hidden, {}, context).out}, context) /
                  std::sqrt(hidden_size_)
            : router_(weights, input.normalized, context);
    const at::Tensor bias =
        choice_bias_.defined() ? sent_to(logits.device(), choice_bias_) : choice_bias_;
    RoutedTokens routed =
        spec_.sigmoid ? route_by_sigmoid(context.kernels, logits, bias, spec_.top_k,
                                         spec_.renormalizes, *spec_.sigmoid)
                      : route_tokens(context.kernels, logits, spec_.top_k, spec_.renormalizes);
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
  ExpertExchange exchange_;
  ExpertProjection input_;
  ExpertProjection output_;
  Linear router_;
  std::optional<Norm> router_norm_;
  ParameterList::Handle expert_scales_;
  at::Tensor choice_bias_;  // on the host
};

}  // namespace

std::unique_ptr<Sublayer> make_sublayer(const MoeSpec& spec, const SublayerSite& site) {
  return std::make_unique<Moe>(spec, site.blueprint, site.parameters, site.prefix(),
                               load_accumulators(spec.count, site.layer));
}

}  // namespace zerotrain
