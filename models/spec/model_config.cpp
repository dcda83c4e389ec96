#include "models/spec/model_config.h"

#include <map>

namespace zerotrain {
namespace {

// Far above any real model's, and low enough that products of sizes cannot overflow.
constexpr int64_t kLargestSize = int64_t{1} << 24;

}  // namespace

const Json& ModelConfig::value(const std::string& key) const {
  static const Json kAbsent;
  const auto found = object_.find(key);
  return found == object_.end() ? kAbsent : *found;
}

ModelConfig ModelConfig::section(const std::string& key) const {
  if (has(key) && !value(key).is_object()) reject(key, "it must be an object");
  return {has(key) ? value(key) : Json::object(), location_ + key + "."};
}

ModelConfig ModelConfig::with_defaults(Json defaults) const {
  defaults.update(object_);
  return {std::move(defaults), location_};
}

ModelConfig ModelConfig::with(const Json& values) const {
  ModelConfig changed = *this;
  changed.object_.update(values);
  return changed;
}

void ModelConfig::reject(const std::string& key, std::string_view reason) const {
  throw InputError("{}{} is {}; {}", location_, key, has(key) ? excerpt(value(key)) : "missing",
                   reason);
}

int64_t ModelConfig::size(const std::string& key, std::optional<int64_t> fallback) const {
  return size_up_to(kLargestSize, key, fallback);
}

int64_t ModelConfig::size_up_to(int64_t most, const std::string& key,
                                std::optional<int64_t> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!value(key).is_number_integer() || value(key) < 1 || value(key) > most) {
    reject(key, formatted("it must be a whole number from 1 to {}", most));
  }
  return value(key);
}

double ModelConfig::number(const std::string& key, std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!value(key).is_number() || value(key) < 0) reject(key, "it must be a number, 0 or more");
  return value(key);
}

double ModelConfig::positive(const std::string& key, std::optional<double> fallback) const {
  const double given = number(key, fallback);
  if (given <= 0) reject(key, "it must be above 0");
  return given;
}

double ModelConfig::dropout(const std::string& key, double fallback) const {
  const double rate = number(key, fallback);
  if (rate >= 1) reject(key, "it must be below 1");
  return rate;
}

bool ModelConfig::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!value(key).is_boolean()) reject(key, "it must be true or false");
  return value(key);
}

std::string ModelConfig::word(const std::string& key,
                              const std::optional<std::string>& fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!value(key).is_string()) reject(key, "it must be a string");
  return value(key);
}

Activation ModelConfig::activation(const std::string& key, const std::string& fallback) const {
  const std::map<std::string, Activation> known = {
      {"silu", Activation::kSilu},          {"swish", Activation::kSilu},
      {"gelu", Activation::kGelu},          {"gelu_new", Activation::kGeluTanh},
      {"gelu_fast", Activation::kGeluTanh}, {"gelu_pytorch_tanh", Activation::kGeluTanh},
      {"relu", Activation::kRelu},          {"relu2", Activation::kSquaredRelu}};
  const auto found = known.find(word(key, fallback));
  if (found == known.end())
    reject(key, "zerotrain implements silu, relu, relu2 and the gelu variants");
  return found->second;
}

std::vector<int32_t> ModelConfig::token_ids(const std::string& key) const {
  std::vector<int32_t> ids;
  // Iterating a null gives nothing, and a number gives itself.
  for (const Json& id : value(key)) {
    if (!id.is_number_integer() || id < -kLargestSize || id > kLargestSize) {
      reject(key, "it must be a token id or a list of them");
    }
    ids.push_back(id);
  }
  return ids;
}

void ModelConfig::require(const std::string& key, const Json& supported) const {
  if (has(key) && value(key) != supported) {
    reject(key, supported.is_null() ? "zerotrain does not implement this setting"
                                    : formatted("zerotrain implements only {}", supported.dump()));
  }
}

}  // namespace zerotrain
