// What one layer is made of: a mixer, which looks at other tokens, and a feed-forward, which does
// not. The names are of modules inside the layer, and an empty one is of a part that it lacks.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/delta/heads.h"
#include "kernels/kinds.h"

namespace zerotrain {

struct AttentionSpec {
  // What the input modules give, side by side.
  enum class Inputs : uint8_t {
    kQueriesKeysValues,
    kByHead,        // q, k and v of a head, then of the next
    kGatedQueries,  // each query is followed by a gate for its head's result
    kKeysAsValues,
    kQueries,  // the keys and values are those of the layer `lender`
  };
  // A query is multiplied by 1 + rate * log(1 + the whole periods before its position).
  struct QueryGrowth {
    double rate = 0;
    int64_t period = 1;
  };

  bool slides() const { return scores.window != AttentionScores().window; }

  std::vector<std::string> input_modules;  // one for each part, or one for all
  std::string output_module;
  std::string query_norm;  // of each head
  std::string key_norm;
  std::string sinks;

  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  Inputs inputs = Inputs::kQueriesKeysValues;
  bool input_bias = false;
  bool output_bias = false;
  bool normalizes_values = false;  // with no weight
  AttentionScores scores;

  std::optional<size_t> rotary = 0;  // which of the model's
  bool rotates_neighbours = false;   // otherwise feature i turns with feature i + pairs
  QueryGrowth query_growth;

  bool lends = false;  // its keys and values, to later layers that have its rotary positions
  int64_t lender = 0;
};

// Gated DeltaNet.
struct DeltaNetSpec {
  std::string module;
  DeltaHeads heads;
  int64_t taps = 0;  // of its convolution
  Activation activation = Activation::kSilu;
};

struct MlpSpec {
  std::vector<std::string> input_modules;  // gate and up, or one for both, or just up
  std::string output_module;
  int64_t width = 0;
  Activation activation = Activation::kSilu;
  bool gated = false;
  bool bias = false;
};

// A mixture of gated MLPs, of which each token chooses some.
struct ExpertsSpec {
  std::string module;  // which has the tensors kExpertsInput and kExpertsOutput
  std::string router;
  std::string router_norm;    // a tensor; the router then normalises the residual for itself
  std::string expert_scales;  // a tensor, with a factor for each expert's weight

  int64_t count = 0;
  int64_t chosen = 0;
  int64_t width = 0;
  Activation activation = Activation::kSilu;
  bool renormalizes = true;  // the weights of a token's choices add up to 1
  bool bias = false;         // the router's too
  // With the inputs first, the gate's outputs and the up's alternate.
  WeightLayout layout = WeightLayout::kOutIn;
};

constexpr std::string_view kExpertsInput = "gate_up_proj";
constexpr std::string_view kExpertsOutput = "down_proj";

inline bool is_of_experts(std::string_view tensor) {
  return tensor.find(".experts.") != std::string_view::npos;
}

// And an MLP that all tokens take.
struct SharedExpertSpec {
  ExpertsSpec experts;
  MlpSpec mlp;
  std::string mlp_gate;  // the sigmoid of its one output multiplies the MLP's
  std::string mlp_output_norm;
  std::string experts_norm;  // of the residual; without it, the experts take the MLP's input
  std::string experts_output_norm;
};

// A last step, which feeds in an embedding of the token that is the layer's own.
struct LayerEmbeddingSpec {
  int64_t rows = 0;
  int64_t width = 0;
  Activation activation = Activation::kGeluTanh;
};

struct LayerSpec {
  // Null without a mixture.
  const ExpertsSpec* experts() const {
    const auto* shared = std::get_if<SharedExpertSpec>(&feed_forward);
    return shared != nullptr ? &shared->experts : std::get_if<ExpertsSpec>(&feed_forward);
  }

  std::string mixer_norm;
  std::variant<AttentionSpec, DeltaNetSpec> mixer;
  std::string mixer_output_norm;
  std::string feed_forward_norm;  // empty if it takes the mixer's input
  std::variant<MlpSpec, ExpertsSpec, SharedExpertSpec> feed_forward;
  std::string feed_forward_output_norm;
  bool parallel = false;  // the feed-forward does not see what the mixer adds
  std::optional<LayerEmbeddingSpec> embedding;
  std::string output_scale;  // a tensor that does not train
};

}  // namespace zerotrain
