#include "kernels/activation.h"
#include "models/feed_forward/feed_forward.h"
#include "models/tensor_parallel.h"

namespace zerotrain {
namespace {

class Mlp final : public FeedForward {
 public:
  Mlp(const MlpSpec& spec, const Blueprint& blueprint, ParameterList& parameters,
      const std::string& prefix)
      : activation_(spec.activation),
        gated_(spec.gated),
        split_(is_split(blueprint.plan, prefix, spec.input_modules, spec.output_module)),
        outer_width_(blueprint.architecture.width) {
    const Architecture& model = blueprint.architecture;
    const Part inner{spec.width,
                     split_ ? blueprint.plan.share(spec.width, "MLP width") : Range{0, spec.width},
                     split_ ? Replication{} : blueprint.plan.replicated()};
    width_ = inner.share.size();
    const std::vector<Part> parts(gated_ ? 2 : 1, inner);
    input_ = {
        blueprint, parameters,
        from_residual(model, projections_of(prefix, spec.input_modules, parts), spec.bias, split_)};
    output_ = {blueprint, parameters,
               to_residual(model, prefix + spec.output_module, inner, spec.bias, split_)};
    output_dropout_ = {model.dropout.residual, prefix + "mlp"};
  }

  bool can_add_in_place() const override { return output_.can_add_in_place() && !output_dropout_; }

  at::Tensor operator()(const Tensors& weights, const FeedForwardInput& input,
                        const BlockContext& context) const override {
    Features x = input.normalized;
    if (split_) x.values = enter_split_region(x.values, context.tensor_group);
    const auto activated = [this, inner = input_(weights, x, context), &context] {
      return activate(context.kernels, inner, activation_, gated_);
    };
    Features hidden{activated()};
    if (context.recompute_elementwise) hidden.rebuild = activated;
    return output_dropout_(output_(weights, hidden, context, input.onto), context);
  }

  // Backward takes the gradients of the activation's result and input. The result has been let go
  // by then.
  SublayerBytes bytes(const PlannedBatch& batch) const override {
    const int64_t inner = (gated_ ? 2 : 1) * width_;
    return {batch.bytes_of(kept_by(input_, outer_width_, batch) + inner +
                           kept_by(output_, width_, batch)),
            batch.bytes_of(inner +
                           (output_.keeps_input() && !batch.recompute_elementwise ? 0 : width_) +
                           (output_.drops() ? width_ : 0))};
  }

 private:
  Activation activation_;
  bool gated_;
  bool split_;
  int64_t outer_width_;
  int64_t width_ = 0;  // on this rank
  Linear input_;
  Linear output_;
  DropoutSite output_dropout_;
};

}  // namespace

std::unique_ptr<FeedForward> make_feed_forward(const MlpSpec& spec, const Blueprint& blueprint,
                                               ParameterList& parameters, int64_t layer) {
  return std::make_unique<Mlp>(spec, blueprint, parameters,
                               blueprint.architecture.names.of_layer(layer));
}

}  // namespace zerotrain
