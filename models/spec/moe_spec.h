#pragma once

#include "models/spec/mlp_spec.h"

namespace zerotrain {

// A mixture of experts (MoE): MLPs, of which a router picks `top_k` for each token. The names
// are inside the layer; an empty one means that the part is absent.
struct MoeSpec {
  SublayerTraits traits(int64_t hidden_size) const {
    return {.parameters = 3.0 * static_cast<double>(count * intermediate_size) *
                          static_cast<double>(hidden_size),
            .kernels = {.experts = true},
            .experts = ExpertTensors{module, router, count, layout, input_tensor(), choice_bias}};
  }
  std::string_view input_tensor() const { return gated ? kGatedExpertsInput : kPlainExpertsInput; }

  std::string module;  // holds `input_tensor()` and kExpertsOutput
  std::string router;
  std::string router_norm;    // a tensor; with it, the router normalises the residual for itself
  std::string expert_scales;  // a tensor, with a factor for each expert's routing weight
  std::string choice_bias;    // a tensor of Architecture::buffers, for sigmoid routing

  int64_t count = 0;
  int64_t top_k = 0;
  int64_t intermediate_size = 0;
  Activation activation = Activation::kSilu;
  bool gated = true;
  std::optional<SigmoidRouting> sigmoid;  // otherwise the routing weights are a softmax
  bool renormalizes = true;               // a token's routing weights add up to 1
  bool bias = false;                      // in the experts and in the router
  WeightLayout layout = WeightLayout::kOutIn;
  bool interleaved = false;  // the outputs of the gate and of the up projection alternate
};

// An MoE beside a shared expert: an MLP that every token goes through.
struct SharedExpertSpec {
  SublayerTraits traits(int64_t hidden_size) const {
    SublayerTraits both = experts.traits(hidden_size);
    both.parameters += mlp.traits(hidden_size).parameters;
    return both;
  }

  MoeSpec experts;
  MlpSpec mlp;
  std::string mlp_gate;  // the sigmoid of this module's one output multiplies the MLP's result
  std::string mlp_output_norm;
  std::string experts_norm;  // normalises the residual; if absent, experts take the MLP's input
  std::string experts_output_norm;
};

}  // namespace zerotrain
