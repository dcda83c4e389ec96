// RoPE, and the kinds of RoPE scaling that extend it to a longer context.
#pragma once

#include "models/families/layers.h"
#include "models/spec/model_config.h"

namespace zerotrain {

struct RopeSettings {
  // `scaling_section` may have its own `rope_theta`.
  RopeSettings(ModelConfig model_config, ModelConfig scaling_section, double default_theta);

  ModelConfig config;
  ModelConfig scaling;
  double theta;
  std::string type;
  std::optional<double> rotated_fraction;  // set in a family that can rotate only part of a head
  std::optional<int64_t> head_size;        // set if the layers' head sizes differ
};

// Reads `theta_key` and `rope_scaling`, or `rope_parameters` as transformers 5 writes them.
RopeSettings rope_settings(const ModelConfig& config, const std::string& theta_key = "rope_theta");

// Reads the rotated fraction of a head from the scaling section's `partial_rotary_factor`, or else
// from the config's `key`.
RopeSettings with_rotated_fraction(RopeSettings settings, const std::string& key, double fallback);

// Appends to Architecture::rope, and sets whether the model extrapolates.
void add_rope(Architecture& model, const RopeSettings& settings);

Rope plain_rope(double theta, int64_t rotary_dim);

}  // namespace zerotrain
