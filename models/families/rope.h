// Rotary positions, and the ways to stretch them over a longer context.
#pragma once

#include "models/families/layers.h"
#include "models/spec/model_config.h"

namespace zerotrain {

struct RopeSettings {
  // `scaling_section` may have its own `rope_theta`.
  RopeSettings(ModelConfig whole, ModelConfig scaling_section, double default_theta);

  ModelConfig config;
  ModelConfig scaling;
  double theta;
  std::string type;
  std::optional<double> rotated_share;  // of a head, in a family that can turn only part of it
  std::optional<int64_t> head_size;     // where the layers differ in that
};

// From `theta_key` and `rope_scaling`, or from `rope_parameters` as transformers 5 writes them.
RopeSettings rope_settings(const ModelConfig& config, const std::string& theta_key = "rope_theta");

// From the section's `partial_rotary_factor`, or else the config's `key`.
RopeSettings with_rotated_share(RopeSettings rope, const std::string& key, double fallback);

// Also sets how many positions the model can take.
void add_rope(Architecture& model, const RopeSettings& rope);

Rope plain_rope(double theta, int64_t rotated_features);

}  // namespace zerotrain
