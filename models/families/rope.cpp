#include "models/families/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace zerotrain {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";

const char* type_key(const ModelConfig& scaling) {
  return scaling.has("rope_type") ? "rope_type" : "type";
}

// As in transformers, the top-level key takes precedence over the scaling section's.
double original_context(const RopeSettings& settings, const Architecture& model) {
  return settings.config.positive(
      kOriginalContext,
      settings.scaling.positive(kOriginalContext, static_cast<double>(model.max_positions)));
}

double scaling_factor_of(const RopeSettings& settings, const Architecture& model) {
  return settings.scaling.positive(
      "factor", static_cast<double>(model.max_positions) / original_context(settings, model));
}

// Divides each pair's frequency by `factor`, and blends the original back in with the weight
// `unscaled(pair)`.
template <class Unscaled>
void slow_down(Rope& rope, double factor, const Unscaled& unscaled) {
  for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
    const double frequency = rope.frequencies[pair];
    rope.frequencies[pair] = static_cast<float>(
        std::lerp(frequency / factor, frequency, std::clamp<double>(unscaled(pair), 0, 1)));
  }
}

// Llama 3.1 slows the long wavelengths, keeps the short ones, and blends between.
void apply_llama3(Rope& rope, const RopeSettings& settings, const Architecture& model) {
  const double low = settings.scaling.number("low_freq_factor");
  const double high = settings.scaling.number("high_freq_factor");
  if (high <= low) settings.scaling.reject("high_freq_factor", "it must be above low_freq_factor");
  const double context = original_context(settings, model);
  slow_down(rope, settings.scaling.positive("factor"), [&](size_t pair) {
    return (context * rope.frequencies[pair] / (2 * std::numbers::pi) - low) / (high - low);
  });
}

// YaRN blends by the pair's index, and sharpens the attention.
void apply_yarn(Rope& rope, const RopeSettings& settings, const Architecture& model) {
  const ModelConfig& scaling = settings.scaling;
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_with_rotations = [&](const char* key, double fallback) {
    const double rotations = scaling.number(key, 0) > 0 ? scaling.number(key) : fallback;
    return pairs *
           std::log(original_context(settings, model) / (rotations * 2 * std::numbers::pi)) /
           std::log(settings.theta);
  };
  double low = pair_with_rotations("beta_fast", 32);
  double high = pair_with_rotations("beta_slow", 1);
  if (scaling.flag("truncate", true))
    std::tie(low, high) = std::pair(std::floor(low), std::ceil(high));
  low = std::max(low, 0.0);
  high = std::min(high, 2 * pairs - 1);
  const double ramp = high == low ? 1e-3 : high - low;
  const double factor = scaling_factor_of(settings, model);
  slow_down(rope, factor,
            [&](size_t pair) { return 1 - (static_cast<double>(pair) - low) / ramp; });

  const auto sharpening = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const double own = scaling.number("mscale", 0);
  const double of_all = scaling.number("mscale_all_dim", 0);
  rope.amplitude =
      scaling.number("attention_factor",
                     own > 0 && of_all > 0 ? sharpening(own) / sharpening(of_all) : sharpening(1));
}

std::vector<float> divided_by(std::vector<float> frequencies, const ModelConfig& scaling,
                              const char* key) {
  const Json& factors = scaling.value(key);
  if (!factors.is_array() || factors.size() != frequencies.size() ||
      !std::ranges::all_of(factors, [](const Json& one) { return one.is_number() && one > 0; }))
    scaling.reject(key, formatted("it must list {} numbers above 0", frequencies.size()));
  for (size_t pair = 0; pair < factors.size(); ++pair)
    frequencies[pair] /= factors[pair].get<float>();
  return frequencies;
}

// transformers chooses the factors by a batch's longest sequence. Here each sequence goes by its
// own length, so that a sample's loss does not depend on its neighbours.
void apply_longrope(Rope& rope, const RopeSettings& settings, const Architecture& model) {
  rope.long_frequencies = divided_by(rope.frequencies, settings.scaling, "long_factor");
  rope.frequencies = divided_by(rope.frequencies, settings.scaling, "short_factor");
  const double context = original_context(settings, model);
  rope.amplitude = settings.scaling.number(
      "attention_factor",
      std::sqrt(1 +
                std::log(std::max(scaling_factor_of(settings, model), 1.0)) / std::log(context)));
  if (context < static_cast<double>(model.max_positions))
    rope.short_context = static_cast<int64_t>(context);
}

// The frequencies are spaced as for the full head, but only a fraction of the pairs rotates.
void apply_proportional(Rope& rope, const RopeSettings& settings) {
  const double rotating_pairs = std::floor(settings.scaling.number("partial_rotary_factor", 1) *
                                           static_cast<double>(rope.frequencies.size()));
  const double factor = settings.scaling.positive("factor", 1);
  for (double pair = 0; float& frequency : rope.frequencies)
    frequency = pair++ < rotating_pairs ? static_cast<float>(frequency / factor) : 0;
}

int64_t rotary_dim(const RopeSettings& settings, int64_t head_size) {
  if (!settings.rotated_fraction && settings.type != "proportional") {
    settings.config.require("partial_rotary_factor", 1);
    settings.scaling.require("partial_rotary_factor", 1);
  }
  const double fraction =
      settings.type == "proportional" ? 1 : settings.rotated_fraction.value_or(1);
  const auto rotated =
      static_cast<int64_t>(static_cast<double>(head_size) * std::min(fraction, 2.0));
  if (rotated % 2 != 0 || rotated < 2 || rotated > head_size) {
    settings.config.reject(
        fraction == 1 ? "head_dim" : "partial_rotary_factor",
        formatted("RoPE must rotate an even number of a head's {} dimensions, not {}", head_size,
                  rotated));
  }
  return rotated;
}

}  // namespace

RopeSettings::RopeSettings(ModelConfig model_config, ModelConfig scaling_section,
                           double default_theta)
    : config(std::move(model_config)),
      scaling(std::move(scaling_section)),
      theta(scaling.positive("rope_theta", default_theta)),
      type(scaling.word(type_key(scaling), "default")) {}

RopeSettings rope_settings(const ModelConfig& config, const std::string& theta_key) {
  return {config, config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters"),
          config.positive(theta_key, 1e4)};
}

RopeSettings with_rotated_fraction(RopeSettings settings, const std::string& key, double fallback) {
  settings.rotated_fraction =
      settings.scaling.number("partial_rotary_factor", settings.config.number(key, fallback));
  return settings;
}

Rope plain_rope(double theta, int64_t rotary_dim) {
  Rope rope;
  for (int64_t i = 0; i < rotary_dim; i += 2) {
    rope.frequencies.push_back(static_cast<float>(
        std::pow(theta, -static_cast<double>(i) / static_cast<double>(rotary_dim))));
  }
  return rope;
}

void add_rope(Architecture& model, const RopeSettings& settings) {
  const int64_t head_size =
      settings.head_size.value_or(all<AttentionSpec>(model).at(0).get().head_size);
  Rope rope = plain_rope(settings.theta, rotary_dim(settings, head_size));
  if (settings.type == "linear") {
    slow_down(rope, settings.scaling.positive("factor"), [](size_t /*pair*/) { return 0; });
  } else if (settings.type == "llama3") {
    apply_llama3(rope, settings, model);
  } else if (settings.type == "yarn") {
    apply_yarn(rope, settings, model);
  } else if (settings.type == "longrope") {
    apply_longrope(rope, settings, model);
  } else if (settings.type == "proportional") {
    apply_proportional(rope, settings);
  } else if (settings.type != "default") {
    settings.scaling.reject(
        type_key(settings.scaling),
        "zerotrain implements default, linear, llama3, yarn, longrope and proportional");
  }
  model.extrapolates = settings.type != "longrope";
  model.rope.push_back(std::move(rope));
}

}  // namespace zerotrain
