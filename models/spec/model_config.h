#pragma once

#include "core/json.h"
#include "models/spec/architecture.h"

namespace zerotrain {

constexpr int64_t kMostLayers = 1024;
constexpr int64_t kMostHeads = 1024;
constexpr int64_t kLargestHead = 4096;
constexpr int64_t kLargestKernelSize = 64;  // of a short convolution
constexpr int64_t kLargestHiddenSize = 65536;

// An object in a config.json, read with errors that name the file, the key and the value. A null is
// an absent key; a getter with no fallback requires its key.
class ModelConfig {
 public:
  ModelConfig(Json object, std::string location)
      : object_(std::move(object)), location_(std::move(location)) {}

  bool has(const std::string& key) const { return !value(key).is_null(); }
  const Json& value(const std::string& key) const;
  ModelConfig section(const std::string& key) const;
  // A copy that has `defaults` for the missing keys. A null stays, since it may mean "none".
  ModelConfig with_defaults(Json defaults) const;
  // A copy in which `values` override the config's own.
  ModelConfig with(const Json& values) const;

  int64_t size(const std::string& key, std::optional<int64_t> fallback = std::nullopt) const;
  // Reads a size from 1 to `most`.
  int64_t size_up_to(int64_t most, const std::string& key,
                     std::optional<int64_t> fallback = std::nullopt) const;
  double number(const std::string& key, std::optional<double> fallback = std::nullopt) const;
  double positive(const std::string& key, std::optional<double> fallback = std::nullopt) const;
  double dropout(const std::string& key, double fallback = 0) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string word(const std::string& key,
                   const std::optional<std::string>& fallback = std::nullopt) const;
  Activation activation(const std::string& key, const std::string& fallback) const;
  // Reads one token id or a list of them.
  std::vector<int32_t> token_ids(const std::string& key) const;

  // Refuses any value but the one that we implement.
  void require(const std::string& key, const Json& supported) const;

  [[noreturn]] void reject(const std::string& key, std::string_view reason) const;

 private:
  Json object_;
  std::string location_;  // what precedes a key in a message
};

}  // namespace zerotrain
