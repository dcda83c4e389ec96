// The mixer of LFM2: out = second gate * convolution(first gate * x), where all three are
// projections of the input.
#include <ATen/TensorOperators.h>

#include "models/parallel/collectives.h"
#include "models/parallel/head_exchange.h"
#include "models/sublayers/convolution.h"

namespace zerotrain {
namespace {

// The channels are independent, so runs of them can be divided among ranks as heads are. Runs of 64
// keep each rank's part aligned.
int64_t channels_in_a_head(int64_t channels) { return channels % 512 == 0 ? 64 : 1; }

class GatedConvolution final : public Sublayer {
 public:
  GatedConvolution(const GatedConvolutionSpec& spec, const Blueprint& blueprint,
                   ParameterList& parameters, const std::string& prefix)
      : hidden_size_(blueprint.architecture.hidden_size),
        head_size_(channels_in_a_head(hidden_size_)),
        tensor_parallel_(decide_tensor_parallel(blueprint.plan, prefix, {"in_proj"}, "out_proj")),
        heads_(tensor_parallel_ ? blueprint.plan.even_local_range(hidden_size_ / head_size_,
                                                                  "number of groups of channels")
                                : Range{0, hidden_size_ / head_size_}),
        exchange_(
            {heads_.size(), heads_.size()},
            hidden_size_ / head_size_ / (tensor_parallel_ ? blueprint.position.tensor.size : 1),
            blueprint.position) {
    const Architecture& model = blueprint.architecture;
    const Part channels{hidden_size_, heads_.scaled(head_size_),
                        tensor_parallel_ ? Replication{} : blueprint.plan.replicated()};
    input_ = {blueprint, parameters,
              from_residual(model, projections_of(prefix, {"in_proj"}, std::vector(3, channels)),
                            spec.bias, tensor_parallel_)};
    convolution_ = {blueprint,
                    parameters,
                    {prefix + "conv",
                     hidden_size_,
                     {channels.local},
                     channels.replication,
                     spec.kernel_size,
                     spec.bias,
                     Activation::kIdentity}};
    output_ = {blueprint, parameters,
               to_residual(model, prefix + "out_proj", channels, spec.bias, tensor_parallel_)};
  }

  at::Tensor operator()(const Tensors& weights, const SublayerInput& input,
                        const ForwardContext& context) const override {
    ProjectionInput x = input.normalized;
    if (x.values.size(0) == 0) return x.values;
    if (tensor_parallel_) x.values = enter_parallel_region(x.values, context.mesh.tensor());
    const Tensors parts = input_(weights, x, context).split(heads_.size() * head_size_, 1);
    at::Tensor mixed = parts[0] * parts[2];
    if (context.is_split) mixed = exchange_.to_heads({{mixed, &HeadShare::query}}, context);
    const auto own_rows = [&](const at::Tensor& weight) {
      return exchange_.own_rows({weight, &HeadShare::query}, context);
    };
    mixed = convolution_(weights, mixed, own_rows, input.cache, context);
    if (context.is_split) mixed = exchange_.to_tokens(mixed, context);
    const auto gated = [gate = parts[1], mixed] { return gate * mixed; };
    ProjectionInput result{gated()};
    if (context.recompute_elementwise) result.rebuild = gated;
    return output_(weights, result, context);
  }

  // It saves the input projection's result, and the convolution's input and result.
  Cost cost(const PlannedBatch& batch) const override {
    const int64_t ranks = exchange_.ranks();
    const int64_t channels = heads_.size() * head_size_;
    const int64_t mixed = ranks * exchange_.most().query * head_size_;
    const int64_t moved = batch.bytes_of(channels + (ranks > 1 ? mixed / 2 : 0));
    Operations operations{.elementwise = {8 * moved, 24 * moved, 4}};
    operations.add(input_.operations(), batch.tokens).add(output_.operations(), batch.tokens);
    return {
        .saved_bytes = batch.bytes_of(values_saved_by(input_, hidden_size_, batch) + 4 * channels +
                                      mixed + values_saved_by(output_, channels, batch)),
        .scratch_bytes = batch.bytes_of(3 * channels + mixed),
        .flops = batch.tokens * (input_.flops_per_token() + output_.flops_per_token()),
        .all_reduces = Cost::of_region(tensor_parallel_, batch.bytes_of(hidden_size_)),
        .head_exchanges = Cost::of_region(ranks > 1, batch.bytes_of(2 * mixed)),
        .operations = operations};
  }

  std::vector<CachedTensor> cached_tensors() const override {
    return {convolution_.cached_tensor()};
  }

 private:
  int64_t hidden_size_;
  int64_t head_size_;
  bool tensor_parallel_;
  Range heads_;  // on this rank
  HeadExchange exchange_;
  Linear input_;
  Convolution convolution_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Sublayer> make_sublayer(const GatedConvolutionSpec& spec,
                                        const SublayerSite& site) {
  return std::make_unique<GatedConvolution>(spec, site.blueprint, site.parameters,
                                            site.prefix() + spec.module + '.');
}

}  // namespace zerotrain
