// Gated DeltaNet and Mamba-2. Each is a short convolution, a recurrence, and a gated norm.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>

#include "kernels/recurrent/gated_norm.h"
#include "kernels/recurrent/recurrence.h"
#include "models/parallel/collectives.h"
#include "models/parallel/head_exchange.h"
#include "models/sublayers/convolution.h"

namespace zerotrain {
namespace {

constexpr size_t kState = 1;  // an index into the generation cache

// The input projections, and the convolution's channels. Both are ordered as the recurrence takes
// them: the queries, keys and values. The gate and each head's scalars follow, the step last.
struct InputLayout {
  std::vector<Projection> projections;
  std::vector<Range> channels;
};

InputLayout layout_of_delta_net(const std::string& prefix, const Part& keys, const Part& values,
                                const Part& scalars) {
  std::vector<Projection> all = projections_of(prefix, {"in_proj_qkv"}, {keys, keys, values});
  const std::vector<Range> channels = {all[0].outputs, all[1].outputs, all[2].outputs};
  std::ranges::move(
      projections_of(prefix, {"in_proj_z", "in_proj_b", "in_proj_a"}, {values, scalars, scalars}),
      std::back_inserter(all));
  return {all, channels};
}

// The module has the gate, the values, the keys, the queries and the steps.
InputLayout layout_of_mamba(const std::string& prefix, const Part& keys, const Part& values,
                            const Part& scalars) {
  std::vector<Projection> all =
      projections_of(prefix, {"in_proj"}, {values, values, keys, keys, scalars});
  std::reverse(all.begin(), all.begin() + 4);
  const auto channels = [&](size_t i) { return all[i].outputs.shifted(-values.size); };
  return {all, {channels(0), channels(1), channels(2)}};
}

class LinearAttention final : public Sublayer {
 public:
  LinearAttention(const LinearAttentionSpec& spec, const Blueprint& blueprint,
                  ParameterList& parameters, const std::string& prefix)
      : hidden_size_(blueprint.architecture.hidden_size),
        least_step_(spec.least_step),
        heads_(spec.heads) {
    const Architecture& model = blueprint.architecture;
    const RecurrentHeads& all = spec.heads;
    tensor_parallel_ = decide_tensor_parallel(
        blueprint.plan, prefix,
        is_mamba() ? std::vector<std::string>{"in_proj"}
                   : std::vector<std::string>{"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"},
        "out_proj");
    const Replication replication = tensor_parallel_ ? Replication{} : blueprint.plan.replicated();
    const Range key_heads =
        tensor_parallel_ ? blueprint.plan.even_local_range(
                               all.key_heads, is_mamba() ? "n_groups" : "linear_num_key_heads")
                         : Range{0, all.key_heads};
    const Range value_heads = key_heads.scaled(all.value_heads / all.key_heads);
    heads_ = with_counts({value_heads.size(), key_heads.size()});
    const int64_t fewest_keys =
        all.key_heads / (tensor_parallel_ ? blueprint.position.tensor.size : 1);
    exchange_.emplace(HeadCounts{heads_.value_heads, heads_.key_heads},
                      fewest_keys * (all.value_heads / all.key_heads), blueprint.position);

    const Part keys{all.key_channels(), key_heads.scaled(all.key_size), replication};
    const Part values{all.value_channels(), value_heads.scaled(all.value_size), replication};
    const Part scalars{all.value_heads, value_heads, replication};
    const InputLayout layout =
        (is_mamba() ? layout_of_mamba : layout_of_delta_net)(prefix, keys, values, scalars);
    input_ = {blueprint, parameters,
              from_residual(model, layout.projections, spec.bias, tensor_parallel_)};
    convolution_ = {blueprint,
                    parameters,
                    {prefix + "conv1d", all.qkv_channels(), layout.channels, replication,
                     spec.kernel_size, spec.convolution_bias, spec.activation}};
    add_scalars(blueprint, parameters, prefix, scalars);
    add_norm(blueprint, parameters, prefix + "norm", values);
    Linear::Spec output =
        to_residual(model, prefix + "out_proj", values, spec.bias, tensor_parallel_);
    output.takes_adapter = !is_mamba();  // PEFT would refuse to load it
    output_ = {blueprint, parameters, output};
  }

  at::Tensor operator()(const Tensors& weights, const SublayerInput& input,
                        const ForwardContext& context) const override {
    ProjectionInput x = input.normalized;
    if (x.values.size(0) == 0) return x.values;
    if (tensor_parallel_) x.values = enter_parallel_region(x.values, context.mesh.tensor());
    Tensors parts =
        input_(weights, x, context)
            .split_with_sizes(
                with_scalars({heads_.qkv_channels(), heads_.value_channels()}, heads_), 1);
    const at::Tensor gate = parts[1];
    parts.erase(parts.begin() + 1);
    const GatedNormSettings settings{
        is_mamba() ? heads_.value_channels() / heads_.key_heads : heads_.value_size,
        norm_->settings().epsilon, /*gates_first=*/is_mamba()};
    const auto gated = [&kernels = context.kernels,
                        mixed = mix(weights, parts, input.cache, context), gate,
                        weight = norm_->weight_in(weights),
                        settings] { return gated_norm(kernels, mixed, gate, weight, settings); };
    ProjectionInput result{gated()};
    if (context.recompute_elementwise) result.rebuild = gated;
    return output_(weights, result, context);
  }

  // It saves the input projection's result, and those of the convolution and the recurrence. Under
  // sequence parallelism it also saves what it received.
  Cost cost(const PlannedBatch& batch) const override {
    const int64_t ranks = exchange_->ranks();
    const RecurrentHeads mixed = with_counts(exchange_->most());
    PlannedBatch of_tile = batch;
    of_tile.tokens *= ranks;
    const int64_t projected =
        heads_.qkv_channels() + heads_.value_channels() + scalars() * heads_.value_heads;
    const int64_t received = ranks > 1 ? mixed.qkv_channels() + scalars() * mixed.value_heads : 0;
    const int64_t saved =
        values_saved_by(input_, hidden_size_, batch) + projected + heads_.value_channels() +
        values_saved_by(output_, heads_.value_channels(), batch) +
        ranks * (received + mixed.qkv_channels() + 16 * mixed.value_heads / batch.element_bytes);
    const RecurrenceMemory rule = recurrence_memory(mixed, of_tile);
    // A token updates each head's state and queries it. The delta rule reads it first.
    const int64_t state_flops =
        (is_mamba() ? 2 : 3) * matmul_flops(heads_.value_channels() * heads_.key_size, true);
    const int64_t flops = input_.flops_per_token() + output_.flops_per_token() + state_flops;

    // The recurrence's kernels take about as long as these many copies of its memory.
    const int64_t forward_rule = is_mamba() ? 3 * rule.workspace : 4 * rule.saved;
    const int64_t backward_rule = is_mamba() ? 6 * rule.workspace : 10 * rule.saved;
    const int64_t moved = batch.bytes_of(projected) + of_tile.bytes_of(received);
    Operations operations{.elementwise = {2 * moved + forward_rule, 7 * moved + backward_rule, 16}};
    operations.add(input_.operations(), batch.tokens).add(output_.operations(), batch.tokens);
    // The gate's and the residual stream's gradients wait for the recurrence's backward. The delta
    // rule's workspace has room for them.
    const int64_t waiting = is_mamba() ? 2 * heads_.value_channels() + hidden_size_ : 0;
    return {
        .saved_bytes = batch.bytes_of(saved) + rule.saved,
        .scratch_bytes = std::max(batch.bytes_of(projected),
                                  of_tile.bytes_of(mixed.qkv_channels() + mixed.value_channels())) +
                         batch.bytes_of(waiting) + rule.workspace,
        .flops = batch.tokens * flops,
        .all_reduces = Cost::of_region(tensor_parallel_, batch.bytes_of(hidden_size_)),
        .head_exchanges =
            Cost::of_region(ranks > 1, of_tile.bytes_of(received + mixed.value_channels())),
        .operations = operations};
  }

  std::vector<CachedTensor> cached_tensors() const override {
    return {convolution_.cached_tensor(),
            {.row = {heads_.value_heads, heads_.key_size, heads_.value_size}, .in_fp32 = true}};
  }

 private:
  bool is_mamba() const { return heads_.rule == RecurrentRule::kMamba; }
  // For each token and value head: a step, and before it the delta rule's strength.
  int64_t scalars() const { return is_mamba() ? 1 : 2; }

  Shape with_scalars(Shape sizes, const RecurrentHeads& heads) const {
    sizes.insert(sizes.end(), scalars(), heads.value_heads);
    return sizes;
  }

  RecurrentHeads with_counts(HeadCounts counts) const {
    return {counts.key_value, counts.query, heads_.key_size, heads_.value_size, heads_.rule};
  }

  void add_scalars(const Blueprint& blueprint, ParameterList& parameters, const std::string& prefix,
                   const Part& heads) {
    const auto of_heads = [&](const char* name, Initializer initializer) {
      return rows_of_tensor(blueprint, prefix + name, {heads.size}, {heads.local},
                            heads.replication, initializer);
    };
    // The decay rates start between about 1 and 16, and Mamba-2's steps between 0.001 and 0.1.
    log_rates_ =
        parameters.add(of_heads("A_log", {.mean = 1.4, .deviation = 0.8, .uniform = true}));
    Parameter step_bias =
        of_heads("dt_bias", is_mamba() ? Initializer{-4.6, 1.33, true} : Initializer{.mean = 1});
    step_bias.bias_or_norm = true;
    step_bias_ = parameters.add(std::move(step_bias));
    if (is_mamba()) skips_ = parameters.add(of_heads("D", {.mean = 1}));
  }

  void add_norm(const Blueprint& blueprint, ParameterList& parameters, const std::string& module,
                const Part& values) {
    Replication of_all_heads = blueprint.plan.replicated();
    of_all_heads.partial_gradient = tensor_parallel_;
    norm_.emplace(blueprint, parameters,
                  is_mamba()
                      ? Norm::Spec{.module = module,
                                   .size = values.size,
                                   .replication = values.replication,
                                   .local = values.local}
                      : Norm::Spec{module, heads_.value_size, of_all_heads, /*weight_offset=*/0});
  }

  // The queries, keys and values that lie side by side along a dimension.
  std::vector<HeadExchange::OfHeads> split_qkv(const at::Tensor& qkv, int64_t dim) const {
    const Tensors parts = qkv.split_with_sizes(
        {heads_.key_channels(), heads_.key_channels(), heads_.value_channels()}, dim);
    return {{parts[0], &HeadShare::key_value},
            {parts[1], &HeadShare::key_value},
            {parts[2], &HeadShare::query}};
  }

  Tensors of_all_tokens(const Tensors& own, const RecurrentHeads& heads,
                        const ForwardContext& context) const {
    std::vector<HeadExchange::OfHeads> parts = split_qkv(own[0], 1);
    for (const at::Tensor& logits : std::span(own).subspan(1))
      parts.push_back({logits, &HeadShare::query});
    return exchange_->to_heads(parts, context)
        .split_with_sizes(with_scalars({heads.qkv_channels()}, heads), 1);
  }

  // `x` has the queries, keys and values in one tensor, and then the scalars.
  at::Tensor mix(const Tensors& weights, Tensors x, std::span<const at::Tensor> cache,
                 const ForwardContext& context) const {
    const RecurrentHeads heads = with_counts(exchange_->own(context).counts());
    const auto of_heads = [&](const ParameterList::Handle& weight) {
      return exchange_->own_rows({weight.in(weights), &HeadShare::query}, context).to(at::kFloat);
    };
    if (context.is_split) x = of_all_tokens(x, heads, context);
    at::Tensor steps = at::softplus(x.back().to(at::kFloat) + of_heads(step_bias_));
    if (least_step_ > 0) steps = steps.clamp_min(least_step_);
    const auto own_rows = [&](const at::Tensor& weight) { return own_channels(weight, context); };
    const RecurrentInputs inputs{convolution_(weights, x[0], own_rows, cache, context),
                                 steps * of_heads(log_rates_).exp().neg(),
                                 is_mamba() ? steps : x[1].to(at::kFloat), context.tile.positions,
                                 is_mamba() ? of_heads(skips_) : at::Tensor()};
    if (context.cached != nullptr) return mix_cached(inputs, cache[kState], context);
    const at::Tensor mixed = recur(context.kernels, heads, inputs);
    return context.is_split ? exchange_->to_tokens(mixed, context) : mixed;
  }

  at::Tensor own_channels(const at::Tensor& weight, const ForwardContext& context) const {
    if (!context.is_split) return weight;
    Tensors parts;
    for (const HeadExchange::OfHeads& part : split_qkv(weight, 0))
      parts.push_back(exchange_->own_rows(part, context));
    return at::cat(parts);
  }

  // Each chunk of a prompt goes through the rule on its own, and the single tokens go together.
  at::Tensor mix_cached(const RecurrentInputs& all, const at::Tensor& states,
                        const ForwardContext& context) const {
    const CachedPass& pass = *context.cached;
    const std::vector<int64_t>& starts = pass.sequences.query_offsets;
    Tensors parts;
    for (size_t i = 0; i < pass.prefill_slots.size(); ++i) {
      parts.push_back(recur(context.kernels, heads_,
                            all.of_tokens(starts[i], starts[i + 1] - starts[i]),
                            states[pass.prefill_slots[i]]));
    }
    if (const int64_t count = pass.decode_slots.size(0); count > 0) {
      parts.push_back(recur_once(context.kernels, heads_,
                                 all.of_tokens(starts.back() - count, count), states,
                                 pass.decode_slots));
    }
    return parts.size() == 1 ? parts[0] : at::cat(parts);
  }

  int64_t hidden_size_;
  double least_step_;
  RecurrentHeads heads_;  // on this rank
  bool tensor_parallel_ = false;
  std::optional<HeadExchange> exchange_;
  Linear input_;
  Convolution convolution_;
  ParameterList::Handle log_rates_;
  ParameterList::Handle step_bias_;
  ParameterList::Handle skips_;
  std::optional<Norm> norm_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Sublayer> make_sublayer(const LinearAttentionSpec& spec, const SublayerSite& site) {
  return std::make_unique<LinearAttention>(spec, site.blueprint, site.parameters,
                                           site.prefix() + spec.module + '.');
}

}  // namespace zerotrain
