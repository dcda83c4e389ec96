// What tells one decoder-only language model from another. A family (families/) fills this in from
// a config.json, and the same blocks serve them all.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/file.h"
#include "kernels/kinds.h"

namespace zerotrain {

// The modules' names in the model's files. Those inside a layer follow "<layers>.<index>.".
struct ModuleNames {
  std::string base;  // a prefix of all but the head, which some files leave out
  std::string embedding;
  std::string positions;  // empty with rotary positions
  std::string layers;
  std::string attention_norm;
  std::vector<std::string> query_key_value;  // three, or one that holds them side by side
  std::string query_norm;                    // optional, and of each head
  std::string key_norm;
  std::string attention_output;
  std::string attention_output_norm;   // optional
  std::string mlp_norm;                // empty if the MLP takes the attention's input
  std::vector<std::string> mlp_input;  // gate and up, or just up
  std::string mlp_output;
  std::string mlp_output_norm;  // optional
  std::string final_norm;
  std::string head = "lm_head";
};

struct Rotary {
  std::vector<float> frequencies;  // one for each pair of a head's rotated features
  double amplitude = 1;
};

struct DropoutRates {
  double embedding = 0;
  double attention = 0;  // of its weights
  double residual = 0;   // of what the attention and the MLP add

  bool any() const { return embedding > 0 || attention > 0 || residual > 0; }
};

struct Architecture {
  std::string model_type;
  ModuleNames names;

  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t mlp_width = 0;
  int64_t max_positions = 0;
  bool extrapolates = false;  // it can take more positions than that

  NormKind norm = NormKind::kRms;
  double norm_epsilon = 0;
  double norm_weight_offset = 0;   // a norm multiplies by this plus its weight
  bool parallel_residual = false;  // the MLP does not see the same layer's attention
  Activation activation = Activation::kSilu;
  bool gated_mlp = false;
  WeightLayout weight_layout = WeightLayout::kOutIn;
  bool query_key_value_bias = false;
  bool attention_output_bias = false;
  bool mlp_bias = false;
  bool head_bias = false;
  bool tied_head = false;
  bool query_key_value_by_head = false;  // one module gives q, k and v of a head, then of the next
  double embedding_scale = 1;
  double logit_cap = 0;  // above 0, a logit x becomes cap * tanh(x / cap)

  // None with learned positions. If there are two, the sliding layers have the second.
  std::vector<Rotary> rotary;
  bool rotates_neighbours = false;        // otherwise feature i turns with feature i + pairs
  AttentionScores attention;              // whose window is for the sliding layers only
  std::vector<bool> sliding_layers;       // empty if there are none
  bool attention_scale_by_depth = false;  // divided by the layer's number, from 1
  int64_t padding_id = -1;                // an embedding row that lookups do not train

  double initial_deviation = 0;
  double initial_output_deviation = 0;  // of the projections that add to the residual stream

  DropoutRates dropout;
  std::vector<int32_t> stop_ids;

  bool slides(int64_t layer) const { return !sliding_layers.empty() && sliding_layers[layer]; }
};

// Reads a Hugging Face config.json. An unknown family, or a setting that we would not honour, is an
// InputError that names it.
Architecture read_architecture(const Path& config_file);

}  // namespace zerotrain
