#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace zerotrain {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";

const char* type_key(const ModelConfig& scaling) {
  return scaling.has("rope_type") ? "rope_type" : "type";
}

// As in transformers, the config's own counts before the section's.
double original_context(const RopeSettings& rope, const Architecture& model) {
  return rope.config.positive(
      kOriginalContext,
      rope.scaling.positive(kOriginalContext, static_cast<double>(model.max_positions)));
}

double stretch_of(const RopeSettings& rope, const Architecture& model) {
  return rope.scaling.positive(
      "factor", static_cast<double>(model.max_positions) / original_context(rope, model));
}

// Slows each pair by `factor`, but for the share of it that `kept` gives.
template <class Kept>
void slow_down(Rotary& rotary, double factor, const Kept& kept) {
  for (size_t pair = 0; pair < rotary.frequencies.size(); ++pair) {
    const double frequency = rotary.frequencies[pair];
    rotary.frequencies[pair] = static_cast<float>(
        std::lerp(frequency / factor, frequency, std::clamp<double>(kept(pair), 0, 1)));
  }
}

// Llama 3.1 slows the long wavelengths, keeps the short ones, and blends between.
void apply_llama3(Rotary& rotary, const RopeSettings& rope, const Architecture& model) {
  const double low = rope.scaling.number("low_freq_factor");
  const double high = rope.scaling.number("high_freq_factor");
  if (high <= low) rope.scaling.reject("high_freq_factor", "it must be above low_freq_factor");
  const double context = original_context(rope, model);
  slow_down(rotary, rope.scaling.positive("factor"), [&](size_t pair) {
    return (context * rotary.frequencies[pair] / (2 * std::numbers::pi) - low) / (high - low);
  });
}

// YaRN blends by the pair's number instead, and sharpens the attention.
void apply_yarn(Rotary& rotary, const RopeSettings& rope, const Architecture& model) {
  const ModelConfig& scaling = rope.scaling;
  const auto pairs = static_cast<double>(rotary.frequencies.size());
  const auto pair_that_turns = [&](const char* key, double fallback) {
    const double turns = scaling.number(key, 0) > 0 ? scaling.number(key) : fallback;
    return pairs * std::log(original_context(rope, model) / (turns * 2 * std::numbers::pi)) /
           std::log(rope.theta);
  };
  double low = pair_that_turns("beta_fast", 32);
  double high = pair_that_turns("beta_slow", 1);
  if (scaling.flag("truncate", true))
    std::tie(low, high) = std::pair(std::floor(low), std::ceil(high));
  low = std::max(low, 0.0);
  high = std::min(high, 2 * pairs - 1);
  const double ramp = high == low ? 1e-3 : high - low;
  const double factor = stretch_of(rope, model);
  slow_down(rotary, factor,
            [&](size_t pair) { return 1 - (static_cast<double>(pair) - low) / ramp; });

  const auto sharpening = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const double own = scaling.number("mscale", 0);
  const double of_all = scaling.number("mscale_all_dim", 0);
  rotary.amplitude =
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

// transformers chooses the factors by a batch's longest sequence. Here each goes by its own length,
// so that a sample's loss does not depend on its neighbours.
void apply_longrope(Rotary& rotary, const RopeSettings& rope, const Architecture& model) {
  rotary.long_frequencies = divided_by(rotary.frequencies, rope.scaling, "long_factor");
  rotary.frequencies = divided_by(rotary.frequencies, rope.scaling, "short_factor");
  const double context = original_context(rope, model);
  rotary.amplitude = rope.scaling.number(
      "attention_factor",
      std::sqrt(1 + std::log(std::max(stretch_of(rope, model), 1.0)) / std::log(context)));
  if (context < static_cast<double>(model.max_positions))
    rotary.short_context = static_cast<int64_t>(context);
}

// All pairs keep their places and their rates, but only a share of them turns.
void apply_proportional(Rotary& rotary, const RopeSettings& rope) {
  const double turning = std::floor(rope.scaling.number("partial_rotary_factor", 1) *
                                    static_cast<double>(rotary.frequencies.size()));
  const double factor = rope.scaling.positive("factor", 1);
  for (double pair = 0; float& frequency : rotary.frequencies)
    frequency = pair++ < turning ? static_cast<float>(frequency / factor) : 0;
}

int64_t rotated_features(const RopeSettings& rope, int64_t head_size) {
  if (!rope.rotated_share && rope.type != "proportional") {
    rope.config.require("partial_rotary_factor", 1);
    rope.scaling.require("partial_rotary_factor", 1);
  }
  const double share = rope.type == "proportional" ? 1 : rope.rotated_share.value_or(1);
  const auto features = static_cast<int64_t>(static_cast<double>(head_size) * std::min(share, 2.0));
  if (features % 2 != 0 || features < 2 || features > head_size) {
    rope.config.reject(
        share == 1 ? "head_dim" : "partial_rotary_factor",
        formatted("rotary positions need an even number of a head's {} features, not {}", head_size,
                  features));
  }
  return features;
}

}  // namespace

RopeSettings::RopeSettings(ModelConfig whole, ModelConfig scaling_section, double default_theta)
    : config(std::move(whole)),
      scaling(std::move(scaling_section)),
      theta(scaling.positive("rope_theta", default_theta)),
      type(scaling.word(type_key(scaling), "default")) {}

RopeSettings rope_settings(const ModelConfig& config, const std::string& theta_key) {
  return {config, config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters"),
          config.positive(theta_key, 1e4)};
}

RopeSettings with_rotated_share(RopeSettings rope, const std::string& key, double fallback) {
  rope.rotated_share =
      rope.scaling.number("partial_rotary_factor", rope.config.number(key, fallback));
  return rope;
}

Rotary plain_rotary(double theta, int64_t rotated_features) {
  Rotary rotary;
  for (int64_t i = 0; i < rotated_features; i += 2) {
    rotary.frequencies.push_back(static_cast<float>(
        std::pow(theta, -static_cast<double>(i) / static_cast<double>(rotated_features))));
  }
  return rotary;
}

void add_rotary(Architecture& model, const RopeSettings& rope) {
  const int64_t head_size =
      rope.head_size.value_or(model.all<AttentionSpec>().at(0).get().head_size);
  Rotary rotary = plain_rotary(rope.theta, rotated_features(rope, head_size));
  if (rope.type == "linear") {
    slow_down(rotary, rope.scaling.positive("factor"), [](size_t /*pair*/) { return 0; });
  } else if (rope.type == "llama3") {
    apply_llama3(rotary, rope, model);
  } else if (rope.type == "yarn") {
    apply_yarn(rotary, rope, model);
  } else if (rope.type == "longrope") {
    apply_longrope(rotary, rope, model);
  } else if (rope.type == "proportional") {
    apply_proportional(rotary, rope);
  } else if (rope.type != "default") {
    rope.scaling.reject(
        type_key(rope.scaling),
        "zerotrain implements default, linear, llama3, yarn, longrope and proportional");
  }
  model.extrapolates = rope.type != "longrope";
  model.rotary.push_back(std::move(rotary));
}

}  // namespace zerotrain
