#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace zerotrain {
namespace {

double positive(const ModelConfig& config, const std::string& key,
                std::optional<double> fallback = std::nullopt) {
  const double value = config.number(key, fallback);
  if (value <= 0) config.reject(key, "it must be above 0");
  return value;
}

// Llama 3.1: slows the long wavelengths by `factor`, keeps the short ones, and blends between.
double llama3_frequency(const ModelConfig& scaling, double frequency) {
  const double low = scaling.number("low_freq_factor");
  const double high = scaling.number("high_freq_factor");
  if (high <= low) scaling.reject("high_freq_factor", "it must be above low_freq_factor");
  const double turns_in_context =
      scaling.number("original_max_position_embeddings") * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((turns_in_context - low) / (high - low), 0.0, 1.0);
  return std::lerp(frequency / positive(scaling, "factor"), frequency, kept);
}

}  // namespace

std::vector<float> read_rotary_frequencies(const ModelConfig& config, int64_t head_size) {
  const ModelConfig scaling =
      config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  config.require("partial_rotary_factor", 1);
  scaling.require("partial_rotary_factor", 1);
  if (head_size % 2 != 0) {
    config.reject("head_dim",
                  formatted("rotary positions need an even head size, not {}", head_size));
  }
  const double theta = positive(scaling, "rope_theta", positive(config, "rope_theta", 10000));
  const std::string type_key = scaling.has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.word(type_key, "default");

  std::vector<float> frequencies;
  for (int64_t i = 0; i < head_size; i += 2) {
    double frequency = std::pow(theta, -static_cast<double>(i) / static_cast<double>(head_size));
    if (type == "linear") {
      frequency /= positive(scaling, "factor");
    } else if (type == "llama3") {
      frequency = llama3_frequency(scaling, frequency);
    } else if (type != "default") {
      scaling.reject(type_key, "zerotrain implements default, linear and llama3");
    }
    frequencies.push_back(static_cast<float>(frequency));
  }
  return frequencies;
}

}  // namespace zerotrain
