// A mixture of experts, beside an MLP that every token takes.
#include <ATen/TensorOperators.h>

#include "models/feed_forward/feed_forward.h"

namespace zerotrain {
namespace {

class SharedExpert final : public FeedForward {
 public:
  SharedExpert(const SharedExpertSpec& spec, const Blueprint& blueprint, ParameterList& parameters,
               int64_t layer)
      : width_(blueprint.architecture.width),
        mlp_(make_feed_forward(spec.mlp, blueprint, parameters, layer)),
        experts_(make_feed_forward(spec.experts, blueprint, parameters, layer)),
        mlp_output_norm_(norm_in_layer(blueprint, parameters, layer, spec.mlp_output_norm)),
        experts_norm_(norm_in_layer(blueprint, parameters, layer, spec.experts_norm)),
        experts_output_norm_(
            norm_in_layer(blueprint, parameters, layer, spec.experts_output_norm)) {
    if (spec.mlp_gate.empty()) return;
    const std::string module = blueprint.architecture.names.of_layer(layer) + spec.mlp_gate;
    gate_.emplace(blueprint, parameters, unsplit(blueprint, module, width_, 1));
  }

  at::Tensor operator()(const Tensors& weights, const FeedForwardInput& input,
                        const BlockContext& context) const override {
    at::Tensor shared =
        normalized_if(mlp_output_norm_, weights, (*mlp_)(weights, input, context), context);
    if (gate_) shared = shared * (*gate_)(weights, input.normalized, context).sigmoid();
    FeedForwardInput own = input;
    if (experts_norm_)
      own.normalized = experts_norm_->features_of(
          (*experts_norm_)(weights, input.residual, {}, context), weights, context);
    return shared + normalized_if(experts_output_norm_, weights, (*experts_)(weights, own, context),
                                  context);
  }

  // The experts' backward comes first.
  SublayerBytes bytes(const PlannedBatch& batch) const override {
    const SublayerBytes mlp = mlp_->bytes(batch);
    const SublayerBytes experts = experts_->bytes(batch);
    const int64_t results =
        (gate_ ? 1 : 0) + (mlp_output_norm_ ? 1 : 0) + (experts_output_norm_ ? 1 : 0);
    return {mlp.kept + experts.kept + batch.bytes_of(results * width_),
            std::max(experts.backward, mlp.backward - experts.kept)};
  }

 private:
  int64_t width_;
  std::unique_ptr<FeedForward> mlp_;
  std::unique_ptr<FeedForward> experts_;
  std::optional<Norm> mlp_output_norm_;
  std::optional<Norm> experts_norm_;
  std::optional<Norm> experts_output_norm_;
  std::optional<Linear> gate_;
};

}  // namespace

std::unique_ptr<FeedForward> make_feed_forward(const SharedExpertSpec& spec,
                                               const Blueprint& blueprint,
                                               ParameterList& parameters, int64_t layer) {
  return std::make_unique<SharedExpert>(spec, blueprint, parameters, layer);
}

}  // namespace zerotrain
