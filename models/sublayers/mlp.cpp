#include "kernels/activation.h"
#include "models/parallel/collectives.h"
#include "models/sublayers/sublayer.h"

namespace zerotrain {
namespace {

class Mlp final : public Sublayer {
 public:
  Mlp(const MlpSpec& spec, const Blueprint& blueprint, ParameterList& parameters,
      const std::string& prefix)
      : activation_(spec.activation),
        gated_(spec.gated),
        tensor_parallel_(
            decide_tensor_parallel(blueprint.plan, prefix, spec.input_modules, spec.output_module)),
        hidden_size_(blueprint.architecture.hidden_size) {
    const Architecture& model = blueprint.architecture;
    const Part inner{spec.intermediate_size,
                     tensor_parallel_ ? blueprint.plan.local_range(spec.intermediate_size,
                                                                   "MLP intermediate size")
                                      : Range{0, spec.intermediate_size},
                     tensor_parallel_ ? Replication{} : blueprint.plan.replicated()};
    intermediate_size_ = inner.local.size();
    const std::vector<Part> parts(gated_ ? 2 : 1, inner);
    input_ = {blueprint, parameters,
              from_residual(model, projections_of(prefix, spec.input_modules, parts), spec.bias,
                            tensor_parallel_)};
    output_ = {blueprint, parameters,
               to_residual(model, prefix + spec.output_module, inner, spec.bias, tensor_parallel_)};
    output_dropout_ = {model.dropout.residual, prefix + "mlp"};
  }

  bool is_token_wise() const override { return true; }
  bool can_add_in_place() const override { return output_.can_add_in_place() && !output_dropout_; }
  bool can_skip_result() const override { return true; }

  at::Tensor operator()(const Tensors& weights, const SublayerInput& input,
                        const ForwardContext& context) const override {
    ProjectionInput x = input.normalized;
    if (tensor_parallel_) x.values = enter_parallel_region(x.values, context.mesh.tensor());
    const bool fuses_fp8 =
        gated_ && input_.reads_only_fp8(x, context) && output_.reads_only_fp8(x, context);
    const Fp8Gradient d_inner = fuses_fp8 ? std::make_shared<Fp8Rows>() : nullptr;
    const at::Tensor inner = input_(weights, x, context, {}, d_inner);
    const auto activated = [this, inner, &kernels = context.kernels] {
      return activate(kernels, inner, activation_, gated_);
    };
    ProjectionInput hidden = fuses_fp8
                                 ? activate_in_fp8(context.kernels, inner, activation_, d_inner)
                                 : ProjectionInput{activated()};
    if (context.recompute_elementwise) hidden.rebuild = activated;
    return output_dropout_(output_(weights, hidden, context, input.onto), context);
  }

  // Backward's scratch is the gradients of the activation's result and input. A saved result has
  // been freed by then, and its gradient takes its place.
  Cost cost(const PlannedBatch& batch) const override {
    const int64_t inner = (gated_ ? 2 : 1) * intermediate_size_;
    const bool saves_activated = output_.saves_input() && !batch.recompute_elementwise;
    Operations operations{.elementwise = {batch.bytes_of(inner + intermediate_size_),
                                          batch.bytes_of(2 * inner + intermediate_size_), 1}};
    operations.add(input_.operations(), batch.tokens)
        .add(output_.operations(), batch.tokens, /*unread=*/true);
    return {.saved_bytes = batch.bytes_of(values_saved_by(input_, hidden_size_, batch) + inner +
                                          values_saved_by(output_, intermediate_size_, batch)),
            .scratch_bytes = batch.bytes_of(inner + (saves_activated ? 0 : intermediate_size_) +
                                            (output_.drops() ? intermediate_size_ : 0)),
            .flops = batch.tokens * (input_.flops_per_token() + output_.flops_per_token()),
            .all_reduces = Cost::of_region(tensor_parallel_, batch.bytes_of(hidden_size_)),
            .operations = operations};
  }

 private:
  Activation activation_;
  bool gated_;
  bool tensor_parallel_;
  int64_t hidden_size_;
  int64_t intermediate_size_ = 0;  // on this rank
  Linear input_;
  Linear output_;
  DropoutSite output_dropout_;
};

}  // namespace

std::unique_ptr<Sublayer> make_sublayer(const MlpSpec& spec, const SublayerSite& site) {
  return std::make_unique<Mlp>(spec, site.blueprint, site.parameters, site.prefix());
}

}  // namespace zerotrain
