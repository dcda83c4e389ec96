// Gated DeltaNet: a short convolution, the delta rule, and a gated norm of each head's result.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>

#include "kernels/delta/convolution.h"
#include "kernels/delta/delta_rule.h"
#include "kernels/delta/gated_norm.h"
#include "models/parallel/collectives.h"
#include "models/parallel/head_exchange.h"
#include "models/sublayers/sublayer.h"

namespace zerotrain {
namespace {

// Indices into the generation cache.
constexpr size_t kLastInputs = 0;  // the convolution's latest inputs
constexpr size_t kState = 1;

class DeltaNet final : public Sublayer {
 public:
  DeltaNet(const DeltaNetSpec& spec, const Blueprint& blueprint, ParameterList& parameters,
           const std::string& prefix)
      : hidden_size_(blueprint.architecture.hidden_size),
        kernel_size_(spec.kernel_size),
        activation_(spec.activation) {
    const Architecture& model = blueprint.architecture;
    const DeltaHeads& all = spec.heads;
    const std::vector<std::string> by_head = {"in_proj_z", "in_proj_b", "in_proj_a"};
    tensor_parallel_ = decide_tensor_parallel(
        blueprint.plan, prefix, {"in_proj_qkv", by_head[0], by_head[1], by_head[2]}, "out_proj");
    const Replication replication = tensor_parallel_ ? Replication{} : blueprint.plan.replicated();
    const Range key_heads =
        tensor_parallel_ ? blueprint.plan.even_local_range(all.key_heads, "linear_num_key_heads")
                         : Range{0, all.key_heads};
    const Range value_heads = key_heads.scaled(all.value_heads / all.key_heads);
    heads_ = {key_heads.size(), value_heads.size(), all.key_size, all.value_size};
    const int64_t fewest_keys =
        all.key_heads / (tensor_parallel_ ? blueprint.position.tensor.size : 1);
    exchange_.emplace(HeadCounts{heads_.value_heads, heads_.key_heads},
                      fewest_keys * (all.value_heads / all.key_heads), blueprint.position);

    const Part keys{all.key_channels(), key_heads.scaled(all.key_size), replication};
    const Part values{all.value_channels(), value_heads.scaled(all.value_size), replication};
    const Part scalars{all.value_heads, value_heads, replication};
    std::vector<Projection> inputs = projections_of(prefix, {"in_proj_qkv"}, {keys, keys, values});
    const std::vector<Range> channels = {inputs[0].outputs, inputs[1].outputs, inputs[2].outputs};
    std::ranges::move(projections_of(prefix, by_head, {values, scalars, scalars}),
                      std::back_inserter(inputs));
    input_ = {blueprint, parameters,
              from_residual(model, inputs, /*bias=*/false, tensor_parallel_)};

    trains_convolution_ = blueprint.tuning.trains(prefix + "conv1d.weight");
    convolution_ = parameters.add(
        rows_of_tensor(blueprint, prefix + "conv1d.weight", {all.qkv_channels(), 1, kernel_size_},
                       channels, replication, {.deviation = model.initial_deviation}));
    const auto of_heads = [&](const char* name, Initializer initializer) {
      return rows_of_tensor(blueprint, prefix + name, {all.value_heads}, {value_heads}, replication,
                            initializer);
    };
    // The decay rates start between about 1 and 16.
    log_rates_ =
        parameters.add(of_heads("A_log", {.mean = 1.4, .deviation = 0.8, .uniform = true}));
    Parameter step_bias = of_heads("dt_bias", {.mean = 1});
    step_bias.bias_or_norm = true;
    step_bias_ = parameters.add(std::move(step_bias));

    Replication of_all_heads = blueprint.plan.replicated();
    of_all_heads.partial_gradient = tensor_parallel_;
    norm_.emplace(blueprint, parameters,
                  Norm::Spec{prefix + "norm", all.value_size, of_all_heads, /*weight_offset=*/0});
    output_ = {blueprint, parameters,
               to_residual(model, prefix + "out_proj", values, /*bias=*/false, tensor_parallel_)};
  }

  at::Tensor operator()(const Tensors& weights, const SublayerInput& input,
                        const ForwardContext& context) const override {
    ProjectionInput x = input.normalized;
    if (x.values.size(0) == 0) return x.values;
    if (tensor_parallel_) x.values = enter_parallel_region(x.values, context.mesh.tensor());
    const Tensors parts = input_(weights, x, context)
                              .split_with_sizes({heads_.qkv_channels(), heads_.value_channels(),
                                                 heads_.value_heads, heads_.value_heads},
                                                1);
    const auto gated = [&kernels = context.kernels,
                        mixed = mix(weights, {parts[0], parts[2], parts[3]}, input.cache, context),
                        gate = parts[1], weight = norm_->weight_in(weights),
                        epsilon = norm_->settings().epsilon] {
      return gated_norm(kernels, mixed, gate, weight, epsilon);
    };
    ProjectionInput result{gated()};
    if (context.recompute_elementwise) result.rebuild = gated;
    return output_(weights, result, context);
  }

  // It saves the input projection's result, and those of the convolution and the delta rule. Under
  // sequence parallelism it also saves what it received.
  Cost cost(const PlannedBatch& batch) const override {
    const int64_t ranks = exchange_->ranks();
    const DeltaHeads mixed = with_counts(exchange_->most());
    PlannedBatch of_tile = batch;
    of_tile.tokens *= ranks;
    const int64_t projected =
        heads_.qkv_channels() + heads_.value_channels() + 2 * heads_.value_heads;
    const int64_t received = ranks > 1 ? mixed.qkv_channels() + 2 * mixed.value_heads : 0;
    const int64_t saved =
        values_saved_by(input_, hidden_size_, batch) + projected + heads_.value_channels() +
        values_saved_by(output_, heads_.value_channels(), batch) +
        ranks * (received + mixed.qkv_channels() + 16 * mixed.value_heads / batch.element_bytes);
    const DeltaMemory rule = delta_rule_memory(mixed, of_tile);
    // A token meets each head's state three times: to read it, to update it, and to query it.
    const int64_t state_flops = 3 * matmul_flops(heads_.value_channels() * heads_.key_size, true);
    const int64_t flops = input_.flops_per_token() + output_.flops_per_token() + state_flops +
                          matmul_flops(heads_.qkv_channels() * kernel_size_, trains_convolution_);

    // The delta rule's kernels take about as long as these many copies of what it saves.
    constexpr int64_t kForwardCopies = 4;
    constexpr int64_t kBackwardCopies = 10;
    const int64_t moved = batch.bytes_of(projected) + of_tile.bytes_of(received);
    Operations operations{.elementwise = {2 * moved + kForwardCopies * rule.saved,
                                          7 * moved + kBackwardCopies * rule.saved, 16}};
    operations.add(input_.operations(), batch.tokens).add(output_.operations(), batch.tokens);
    return {
        .saved_bytes = batch.bytes_of(saved) + rule.saved,
        .scratch_bytes = std::max(batch.bytes_of(projected),
                                  of_tile.bytes_of(mixed.qkv_channels() + mixed.value_channels())) +
                         rule.workspace,
        .flops = batch.tokens * flops,
        .all_reduces = Cost::of_region(tensor_parallel_, batch.bytes_of(hidden_size_)),
        .head_exchanges =
            Cost::of_region(ranks > 1, of_tile.bytes_of(received + mixed.value_channels())),
        .operations = operations};
  }

  std::vector<CachedTensor> cached_tensors() const override {
    return {{.row = {kernel_size_ - 1, heads_.qkv_channels()}},
            {.row = {heads_.value_heads, heads_.key_size, heads_.value_size}, .in_fp32 = true}};
  }

 private:
  // The parts of the input projection's result that the delta rule reads.
  struct Projected {
    at::Tensor qkv;
    at::Tensor strength_logits;
    at::Tensor step_logits;
  };

  DeltaHeads with_counts(HeadCounts counts) const {
    return {counts.key_value, counts.query, heads_.key_size, heads_.value_size};
  }

  // The queries, keys and values that lie side by side along a dimension.
  std::vector<HeadExchange::OfHeads> split_qkv(const at::Tensor& qkv, int64_t dim) const {
    const Tensors parts = qkv.split_with_sizes(
        {heads_.key_channels(), heads_.key_channels(), heads_.value_channels()}, dim);
    return {{parts[0], &HeadShare::key_value},
            {parts[1], &HeadShare::key_value},
            {parts[2], &HeadShare::query}};
  }

  Projected of_all_tokens(const Projected& own, const DeltaHeads& heads,
                          const ForwardContext& context) const {
    std::vector<HeadExchange::OfHeads> parts = split_qkv(own.qkv, 1);
    for (const at::Tensor& logits : {own.strength_logits, own.step_logits})
      parts.push_back({logits, &HeadShare::query});
    const Tensors all =
        exchange_->to_heads(parts, context)
            .split_with_sizes({heads.qkv_channels(), heads.value_heads, heads.value_heads}, 1);
    return {all[0], all[1], all[2]};
  }

  at::Tensor mix(const Tensors& weights, Projected x, std::span<const at::Tensor> cache,
                 const ForwardContext& context) const {
    const DeltaHeads heads = with_counts(exchange_->own(context).counts());
    const auto of_heads = [&](const ParameterList::Handle& weight) {
      return exchange_->own_rows({weight.in(weights), &HeadShare::query}, context);
    };
    if (context.is_split) x = of_all_tokens(x, heads, context);
    const at::Tensor steps = at::softplus(x.step_logits.to(at::kFloat) + of_heads(step_bias_));
    const at::Tensor filters = own_filters(weights, context);
    DeltaInputs inputs{x.qkv, steps * of_heads(log_rates_).to(at::kFloat).exp().neg(),
                       x.strength_logits.to(at::kFloat), context.tile.positions};
    if (context.cached != nullptr) return mix_cached(inputs, filters, cache, context);
    inputs.qkv =
        convolve_within_sequences(context.kernels, x.qkv, filters, inputs.positions, activation_);
    const at::Tensor mixed = delta_rule(context.kernels, heads, inputs);
    return context.is_split ? exchange_->to_tokens(mixed, context) : mixed;
  }

  at::Tensor own_filters(const Tensors& weights, const ForwardContext& context) const {
    const at::Tensor filters = convolution_.in(weights).squeeze(1);
    if (!context.is_split) return filters;
    Tensors parts;
    for (const HeadExchange::OfHeads& part : split_qkv(filters, 0))
      parts.push_back(exchange_->own_rows(part, context));
    return at::cat(parts);
  }

  // Each chunk of a prompt goes through the rule on its own, and the single tokens go together.
  at::Tensor mix_cached(const DeltaInputs& all, const at::Tensor& filters,
                        std::span<const at::Tensor> cache, const ForwardContext& context) const {
    const CachedPass& pass = *context.cached;
    const std::vector<int64_t>& starts = pass.sequences.query_offsets;
    const auto inputs_of = [&](Range tokens, const at::Tensor& last_inputs) -> DeltaInputs {
      const auto own = [&](const at::Tensor& rows) {
        return rows.slice(0, tokens.begin, tokens.end);
      };
      return {convolved_after(last_inputs, own(all.qkv), filters, context), own(all.log_decays),
              own(all.strength_logits), own(all.positions)};
    };
    Tensors parts;
    for (size_t i = 0; i < pass.prefill_slots.size(); ++i) {
      const int64_t slot = pass.prefill_slots[i];
      at::Tensor state = cache[kState][slot];
      parts.push_back(delta_rule(
          context.kernels, heads_,
          inputs_of({starts[i], starts[i + 1]}, cache[kLastInputs].narrow(0, slot, 1)), &state));
      if (!state.is_alias_of(cache[kState])) cache[kState][slot].copy_(state);
    }
    if (const at::Tensor& slots = pass.decode_slots; slots.size(0) > 0) {
      const at::Tensor last_inputs = cache[kLastInputs].index_select(0, slots);
      const DeltaInputs inputs =
          inputs_of({starts.back() - slots.size(0), starts.back()}, last_inputs);
      cache[kLastInputs].index_copy_(0, slots, last_inputs);
      parts.push_back(delta_rule_step(context.kernels, heads_, inputs, cache[kState], slots));
    }
    return parts.size() == 1 ? parts[0] : at::cat(parts);
  }

  // `x` continues several sequences by equally many tokens. Their `last_inputs` are brought up to
  // date.
  at::Tensor convolved_after(const at::Tensor& last_inputs, const at::Tensor& x,
                             const at::Tensor& filters, const ForwardContext& context) const {
    const int64_t count = last_inputs.size(0);
    const at::Tensor all = at::cat({last_inputs, x.unflatten(0, {count, -1})}, 1);
    last_inputs.copy_(all.slice(1, x.size(0) / count));
    const at::Tensor positions = at::arange(count * all.size(1), context.tile.positions.options());
    return convolve_within_sequences(context.kernels, all.flatten(0, 1), filters, positions,
                                     activation_)
        .view_as(all)
        .slice(1, kernel_size_ - 1)
        .flatten(0, 1);
  }

  int64_t hidden_size_;
  int64_t kernel_size_;
  Activation activation_;
  bool tensor_parallel_ = false;
  DeltaHeads heads_;  // on this rank
  std::optional<HeadExchange> exchange_;
  Linear input_;
  ParameterList::Handle convolution_;
  bool trains_convolution_ = false;
  ParameterList::Handle log_rates_;
  ParameterList::Handle step_bias_;
  std::optional<Norm> norm_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Sublayer> make_sublayer(const DeltaNetSpec& spec, const SublayerSite& site) {
  return std::make_unique<DeltaNet>(spec, site.blueprint, site.parameters,
                                    site.prefix() + spec.module + '.');
}

}  // namespace zerotrain
