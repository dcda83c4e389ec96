// What tells one decoder-only language model from another. A family (families/) fills this in from
// a config.json, and the same blocks serve them all.
#pragma once

#include <functional>
#include <map>
#include <span>

#include "core/file.h"
#include "models/spec/layer_spec.h"

namespace zerotrain {

// The modules' names in transformers. A name inside a layer follows "<layers>.<index>.".
struct ModuleNames {
  std::string of_layer(int64_t index) const { return layers + '.' + std::to_string(index) + '.'; }
  // Those of `expert_modules` that make a tensor of all the experts.
  std::span<const std::string> expert_modules_in(std::string_view tensor) const {
    const std::span all(expert_modules);
    return tensor.ends_with(kExpertsOutput) ? all.last(1) : all.first(all.size() - 1);
  }

  std::string base;  // prefixes every name but the head's; some files leave it out
  std::string embedding;
  std::string positions;  // the learned position embedding; empty with RoPE
  std::string layers;
  std::string final_norm;
  std::string head = "lm_head";
  // What PEFT adapts where no targets are given.
  std::vector<std::string> peft_targets = {"q_proj", "v_proj"};
  bool multimodal = false;  // the checkpoint has other modules too, such as a vision tower
  // Each pair is a part of a name, and what some weight files have in its place.
  std::vector<std::pair<std::string, std::string>> stored_as;
  // The names of an expert's projections, in files that have a module for each expert. The last is
  // the output projection.
  std::vector<std::string> expert_modules = {"gate_proj", "up_proj", "down_proj"};
  // Whether save_pretrained writes such files.
  bool saves_each_expert = false;
  std::pair<std::string, std::string>
      saved_as;                            // like `stored_as`, for what save_pretrained writes
  bool experts_may_be_transposed = false;  // some files have them in the layout kInOut
};

struct Rope {
  std::vector<float> frequencies;  // one for each pair of a head's rotated dimensions
  double amplitude = 1;
  // LongRoPE rotates all of a sequence by `long_frequencies` if it is longer than `short_context`.
  std::optional<int64_t> short_context;
  std::vector<float> long_frequencies;
};

struct DropoutRates {
  double embedding = 0;
  double attention = 0;  // of the attention weights
  double residual = 0;   // of what the attention and the MLP add

  bool any() const { return embedding > 0 || attention > 0 || residual > 0; }
};

struct Architecture {
  int64_t depth() const { return std::ssize(layers); }
  // The traits of the sublayers of the first `layer_count` layers, in order.
  std::vector<SublayerTraits> traits(int64_t layer_count) const;
  std::vector<SublayerTraits> traits() const { return traits(depth()); }
  // All MoE layers of a model name and lay out their experts alike. Nothing for a dense model.
  std::optional<ExpertTensors> expert_tensors() const;
  // Whether sequences can share the computation of a common prefix.
  bool can_share_prefixes() const;
  // Gives every table that token ids index at least this many rows.
  void grow_vocabulary(int64_t size);
  void set_layout_of_experts(WeightLayout layout);
  // The names and sizes of the vectors that `buffers` should hold.
  std::map<std::string, int64_t> buffer_sizes() const;

  std::string model_type;
  ModuleNames names;

  int64_t vocabulary = 0;
  int64_t hidden_size = 0;
  int64_t max_positions = 0;
  bool extrapolates = false;  // it accepts more than `max_positions` positions
  std::vector<LayerSpec> layers;
  std::vector<Rope> rope;  // at most two

  NormKind norm = NormKind::kRms;
  double norm_epsilon = 0;
  double norm_weight_offset = 0;  // a norm multiplies by this plus its weight
  WeightLayout weight_layout = WeightLayout::kOutIn;

  double embedding_scale = 1;
  int64_t padding_id = -1;  // an embedding row that lookups do not train
  bool head_bias = false;
  bool tied_head = false;
  double logit_softcap = 0;  // if this c is above 0, a logit x becomes c * tanh(x / c)
  double logit_divisor = 1;
  double balancing_weight = 0;  // the coefficient of the MoE load-balancing loss

  double initial_deviation = 0;
  double initial_output_deviation = 0;  // of the projections that add to the residual stream

  DropoutRates dropout;
  std::vector<int32_t> stop_ids;

  // Small tensors of the weight files that never train, and that must stay in fp32. They are read
  // once, in full, and are empty when training from scratch.
  std::map<std::string, std::vector<float>> buffers;
  // What config.json says only in keys that transformers ignores. An export states these too.
  std::map<std::string, double> implied_settings;
};

// The section of a config.json that describes the language model of a multimodal checkpoint.
constexpr const char* kTextConfig = "text_config";

// Reads a Hugging Face config.json. An unknown family, or a setting that we would not honour, is an
// InputError that names it.
Architecture read_architecture(const Path& config_file);

}  // namespace zerotrain
