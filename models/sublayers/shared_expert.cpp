// An MoE beside a shared expert: an MLP that every token goes through.
#include <ATen/TensorOperators.h>

#include "models/sublayers/sublayer.h"

namespace zerotrain {
namespace {

class SharedExpert final : public Sublayer {
 public:
  SharedExpert(const SharedExpertSpec& spec, const Blueprint& blueprint, ParameterList& parameters,
               int64_t layer)
      : hidden_size_(blueprint.architecture.hidden_size),
        mlp_(make_sublayer(spec.mlp, {blueprint, parameters, layer})),
        experts_(make_sublayer(spec.experts, {blueprint, parameters, layer})),
        mlp_output_norm_(norm_in_layer(blueprint, parameters, layer, spec.mlp_output_norm)),
        experts_norm_(norm_in_layer(blueprint, parameters, layer, spec.experts_norm)),
        experts_output_norm_(
            norm_in_layer(blueprint, parameters, layer, spec.experts_output_norm)) {
    if (spec.mlp_gate.empty()) return;
    const std::string module = blueprint.architecture.names.of_layer(layer) + spec.mlp_gate;
    gate_.emplace(blueprint, parameters, replicated_linear(blueprint, module, hidden_size_, 1));
  }

  bool is_token_wise() const override { return experts_->is_token_wise(); }
  bool can_add_in_place() const override {
    return experts_->can_add_in_place() && !experts_norm_ && !experts_output_norm_;
  }
  bool can_skip_result() const override { return can_add_in_place(); }
  int64_t ample_tokens(bool gpu) const override { return experts_->ample_tokens(gpu); }

  at::Tensor operator()(const Tensors& weights, const SublayerInput& input,
                        const ForwardContext& context) const override {
    SublayerInput own = input;
    own.onto = {};
    at::Tensor shared =
        normalized_if(mlp_output_norm_, weights, (*mlp_)(weights, own, context), context);
    if (gate_) shared = shared * (*gate_)(weights, input.normalized, context).sigmoid();
    if (input.onto.sum.defined()) {
      own.onto = {input.onto.sum + shared, input.onto.unread};
      return (*experts_)(weights, own, context);
    }
    if (experts_norm_)
      own.normalized = experts_norm_->as_projection_input(
          (*experts_norm_)(weights, input.hidden, {}, context), weights, context);
    return shared + normalized_if(experts_output_norm_, weights, (*experts_)(weights, own, context),
                                  context);
  }

  // The experts' backward comes first.
  Cost cost(const PlannedBatch& batch) const override {
    const Cost mlp = mlp_->cost(batch);
    const Cost experts = experts_->cost(batch);
    const int64_t results =
        (gate_ ? 1 : 0) + (mlp_output_norm_ ? 1 : 0) + (experts_output_norm_ ? 1 : 0);
    Cost total{
        .saved_bytes = batch.bytes_of(results * hidden_size_),
        .scratch_bytes = std::max(experts.scratch_bytes, mlp.scratch_bytes - experts.saved_bytes),
        .flops = gate_ ? batch.tokens * gate_->flops_per_token() : 0};
    total.add(mlp);
    total.add(experts);
    return total;
  }

 private:
  int64_t hidden_size_;
  std::unique_ptr<Sublayer> mlp_;
  std::unique_ptr<Sublayer> experts_;
  std::optional<Norm> mlp_output_norm_;
  std::optional<Norm> experts_norm_;
  std::optional<Norm> experts_output_norm_;
  std::optional<Linear> gate_;
};

}  // namespace

std::unique_ptr<Sublayer> make_sublayer(const SharedExpertSpec& spec, const SublayerSite& site) {
  return std::make_unique<SharedExpert>(spec, site.blueprint, site.parameters, site.layer);
}

}  // namespace zerotrain
