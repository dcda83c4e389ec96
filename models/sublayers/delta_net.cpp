// Gated DeltaNet: a short convolution, the delta rule, and a gated norm of each head's result.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>

#include "kernels/delta/convolution.h"
#include "kernels/delta/delta_rule.h"
#include "kernels/delta/gated_norm.h"
#include "models/parallel/collectives.h"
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
    Tensors* const cache = input.cache;
    if (x.values.size(0) == 0) return x.values;
    if (tensor_parallel_) x.values = enter_tensor_parallel_region(x.values, context.tensor_group);
    const Tensors parts = input_(weights, x, context)
                              .split_with_sizes({heads_.qkv_channels(), heads_.value_channels(),
                                                 heads_.value_heads, heads_.value_heads},
                                                1);
    if (cache != nullptr) cache->resize(2);
    const at::Tensor steps = at::softplus(parts[3].to(at::kFloat) + step_bias_.in(weights));
    const DeltaInputs inputs{convolved(parts[0], weights, cache, context),
                             steps * log_rates_.in(weights).to(at::kFloat).exp().neg(),
                             parts[2].to(at::kFloat), context.batch.positions};
    const auto gated = [&kernels = context.kernels,
                        mixed = delta_rule(context.kernels, heads_, inputs,
                                           cache != nullptr ? &(*cache)[kState] : nullptr),
                        gate = parts[1], weight = norm_->weight_in(weights),
                        epsilon = norm_->settings().epsilon] {
      return gated_norm(kernels, mixed, gate, weight, epsilon);
    };
    ProjectionInput result{gated()};
    if (context.recompute_elementwise) result.rebuild = gated;
    return output_(weights, result, context);
  }

  // It saves the input projection's result, and those of the convolution and the delta rule.
  Cost cost(const PlannedBatch& batch) const override {
    const int64_t projected =
        heads_.qkv_channels() + heads_.value_channels() + 2 * heads_.value_heads;
    const int64_t saved = values_saved_by(input_, hidden_size_, batch) + projected +
                          heads_.qkv_channels() + heads_.value_channels() +
                          values_saved_by(output_, heads_.value_channels(), batch) +
                          16 * heads_.value_heads / batch.element_bytes;
    const DeltaMemory rule = delta_rule_memory(heads_, batch);
    // A token meets each head's state three times: to read it, to update it, and to query it.
    const int64_t state_flops = 3 * matmul_flops(heads_.value_channels() * heads_.key_size, true);
    const int64_t flops = input_.flops_per_token() + output_.flops_per_token() + state_flops +
                          matmul_flops(heads_.qkv_channels() * kernel_size_, trains_convolution_);
    return {.saved_bytes = batch.bytes_of(saved) + rule.saved,
            .scratch_bytes = batch.bytes_of(projected) + rule.workspace,
            .cache_bytes =
                heads_.state_bytes() + kernel_size_ * heads_.qkv_channels() * batch.element_bytes,
            .flops = batch.tokens * flops,
            .all_reduces = Cost::of_region(tensor_parallel_, batch.bytes_of(hidden_size_))};
  }

 private:
  at::Tensor convolved(const at::Tensor& x, const Tensors& weights, Tensors* cache,
                       const ForwardContext& context) const {
    const at::Tensor filters = convolution_.in(weights).squeeze(1);
    const at::Tensor& positions = context.batch.positions;
    if (cache == nullptr)
      return convolve_within_sequences(context.kernels, x, filters, positions, activation_);
    at::Tensor& last = (*cache)[kLastInputs];
    const at::Tensor all = last.defined() ? at::cat({last, x}) : x;
    last = all.slice(0, -kernel_size_).clone();
    return convolve_within_sequences(context.kernels, all, filters,
                                     at::arange(all.size(0), positions.options()), activation_)
        .slice(0, -x.size(0));
  }

  int64_t hidden_size_;
  int64_t kernel_size_;
  Activation activation_;
  bool tensor_parallel_ = false;
  DeltaHeads heads_;  // on this rank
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
