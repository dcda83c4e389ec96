#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/kinds.h"

namespace zerotrain {

// What the start-up choice of an attention kernel must know of a sublayer.
struct AttentionNeeds {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  AttentionScores scores;
  bool has_sinks = false;
};

// Each of these tensors stacks one projection of all of a layer's experts.
constexpr std::string_view kGatedExpertsInput = "gate_up_proj";
constexpr std::string_view kPlainExpertsInput = "up_proj";
constexpr std::string_view kExpertsOutput = "down_proj";

// How the tensors of a set of experts are named and laid out, for the file formats and PEFT.
struct ExpertTensors {
  std::string_view module;  // inside the layer, as are the router and its bias
  std::string_view router;
  int64_t count = 0;
  WeightLayout layout = WeightLayout::kOutIn;
  std::string_view input;  // kGatedExpertsInput or kPlainExpertsInput
  std::string_view choice_bias;
};

inline bool is_expert_tensor(std::string_view tensor) {
  return tensor.find(".experts.") != std::string_view::npos;
}

// What the rest of zerotrain may know of a sublayer before it is built, whatever its kind. The
// views point into the sublayer's spec.
struct SublayerTraits {
  double parameters = 0;  // roughly, for refusing an absurd config
  // How many values for each token it hands to later layers, such as shared keys and values.
  int64_t passed_on = 0;
  bool reads_embeddings = false;  // it needs the first layer's input too
  KernelFamilies kernels;         // those that start-up must check for it
  bool is_recurrent = false;      // it carries a state along a sequence, which cannot fork
  // A module whose tensors hold several projections side by side, so that their tensor-parallel
  // parts cannot be joined by concatenation.
  std::string_view fused_module;
  std::optional<AttentionNeeds> attention;
  std::optional<ExpertTensors> experts;
};

}  // namespace zerotrain
