// Gated DeltaNet: a short convolution, the delta rule, and a gated norm of each head's result.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>

#include "kernels/activation.h"
#include "kernels/delta/convolution.h"
#include "kernels/delta/delta_rule.h"
#include "models/mixers/mixer.h"
#include "models/tensor_parallel.h"
#include "models/token_batch.h"

namespace zerotrain {
namespace {

// Places in the cache.
constexpr size_t kLastInputs = 0;  // of the convolution
constexpr size_t kState = 1;

class DeltaNet final : public Mixer {
 public:
  DeltaNet(const DeltaNetSpec& spec, const Blueprint& blueprint, ParameterList& parameters,
           const std::string& prefix)
      : width_(blueprint.architecture.width), taps_(spec.taps), activation_(spec.activation) {
    const Architecture& model = blueprint.architecture;
    const DeltaHeads& all = spec.heads;
    const std::vector<std::string> by_head = {"in_proj_z", "in_proj_b", "in_proj_a"};
    split_ = is_split(blueprint.plan, prefix, {"in_proj_qkv", by_head[0], by_head[1], by_head[2]},
                      "out_proj");
    const Replication replication = split_ ? Replication{} : blueprint.plan.replicated();
    const Range key_heads = split_
                                ? blueprint.plan.share_evenly(all.key_heads, "linear_num_key_heads")
                                : Range{0, all.key_heads};
    const Range value_heads = key_heads.scaled(all.value_heads / all.key_heads);
    heads_ = {key_heads.size(), value_heads.size(), all.key_size, all.value_size};

    const Part keys{all.key_features(), key_heads.scaled(all.key_size), replication};
    const Part values{all.value_features(), value_heads.scaled(all.value_size), replication};
    const Part scalars{all.value_heads, value_heads, replication};
    std::vector<Projection> inputs = projections_of(prefix, {"in_proj_qkv"}, {keys, keys, values});
    const std::vector<Range> channels = {inputs[0].outputs, inputs[1].outputs, inputs[2].outputs};
    std::ranges::move(projections_of(prefix, by_head, {values, scalars, scalars}),
                      std::back_inserter(inputs));
    input_ = {blueprint, parameters, from_residual(model, inputs, /*bias=*/false, split_)};

    convolution_ = parameters.add(rows_of_tensor(blueprint, prefix + "conv1d.weight",
                                                 {all.features(), 1, taps_}, channels, replication,
                                                 {.deviation = model.initial_deviation}));
    const auto of_heads = [&](const char* name, Initializer initializer) {
      return rows_of_tensor(blueprint, prefix + name, {all.value_heads}, {value_heads}, replication,
                            initializer);
    };
    // Rates from about 1 to 16.
    log_rates_ =
        parameters.add(of_heads("A_log", {.mean = 1.4, .deviation = 0.8, .uniform = true}));
    Parameter step_bias = of_heads("dt_bias", {.mean = 1});
    step_bias.bias_or_norm = true;
    step_bias_ = parameters.add(std::move(step_bias));

    Replication of_all_heads = blueprint.plan.replicated();
    of_all_heads.partial_gradient = split_;
    norm_.emplace(blueprint, parameters,
                  Norm::Spec{prefix + "norm", all.value_size, of_all_heads, /*weight_offset=*/0});
    output_ = {blueprint, parameters,
               to_residual(model, prefix + "out_proj", values, /*bias=*/false, split_)};
  }

  at::Tensor operator()(const Tensors& weights, Features x, Residual& /*residual*/, Tensors* cache,
                        const BlockContext& context) const override {
    if (x.values.size(0) == 0) return x.values;
    if (split_) x.values = enter_split_region(x.values, context.tensor_group);
    const Tensors parts = input_(weights, x, context)
                              .split_with_sizes({heads_.features(), heads_.value_features(),
                                                 heads_.value_heads, heads_.value_heads},
                                                1);
    if (cache != nullptr) cache->resize(2);
    const at::Tensor steps = at::softplus(parts[3].to(at::kFloat) + step_bias_.in(weights));
    const DeltaInputs inputs{activate(context.kernels, convolved(parts[0], weights, cache, context),
                                      activation_, /*gated=*/false),
                             steps * log_rates_.in(weights).to(at::kFloat).exp().neg(),
                             parts[2].to(at::kFloat).sigmoid(), context.batch.inputs[kPositions]};
    at::Tensor state;
    const at::Tensor mixed =
        delta_rule(context.kernels, heads_, inputs, cache != nullptr ? (*cache)[kState] : state);
    const at::Tensor normalized =
        norm_.value()(weights, mixed.view({-1, heads_.value_size}), {}, context).out;
    const auto gated = [&context, both = at::cat({parts[1], normalized.view_as(mixed)}, 1)] {
      return activate(context.kernels, both, Activation::kSilu, /*gated=*/true);
    };
    Features result{gated()};
    if (context.recompute_elementwise) result.rebuild = gated;
    return output_(weights, result, context);
  }

  // It keeps the inputs of the convolution, of its activation, of the rule, of the norm and of the
  // gate.
  SublayerBytes bytes(const PlannedBatch& batch) const override {
    const int64_t kept = kept_by(input_, width_, batch) + 3 * heads_.features() +
                         3 * heads_.value_features() +
                         kept_by(output_, heads_.value_features(), batch) +
                         16 * heads_.value_heads / batch.element_bytes;
    return {
        batch.bytes_of(kept) + delta_rule_kept_bytes(heads_, batch.tokens, batch.gpu),
        batch.bytes_of(heads_.features()) + delta_rule_workspace(heads_, batch.tokens, batch.gpu)};
  }

 private:
  at::Tensor convolved(const at::Tensor& x, const Tensors& weights, Tensors* cache,
                       const BlockContext& context) const {
    const at::Tensor taps = convolution_.in(weights).squeeze(1);
    const at::Tensor& positions = context.batch.inputs[kPositions];
    if (cache == nullptr) return convolve_within_sequences(context.kernels, x, taps, positions);
    at::Tensor& last = (*cache)[kLastInputs];
    const at::Tensor all = last.defined() ? at::cat({last, x}) : x;
    last = all.slice(0, -taps_).clone();
    return convolve_within_sequences(context.kernels, all, taps,
                                     at::arange(all.size(0), positions.options()))
        .slice(0, -x.size(0));
  }

  int64_t width_;
  int64_t taps_;
  Activation activation_;
  bool split_ = false;
  DeltaHeads heads_;  // on this rank
  Linear input_;
  ParameterList::Handle convolution_;
  ParameterList::Handle log_rates_;
  ParameterList::Handle step_bias_;
  std::optional<Norm> norm_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(const DeltaNetSpec& spec, const Blueprint& blueprint,
                                  ParameterList& parameters, const std::string& prefix) {
  return std::make_unique<DeltaNet>(spec, blueprint, parameters, prefix + spec.module + '.');
}

}  // namespace zerotrain
