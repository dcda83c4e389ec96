// Which weights a run trains, which get an adapter, and which are kept in 4 bits.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/regex.h"

namespace zerotrain {

struct LoraOptions {
  int64_t rank = 8;
  double alpha = 16;
  // Module names, or their ends after a dot, as in PEFT. None means all of the layers' linear ones.
  std::vector<std::string> targets;
  bool rank_stabilized = false;  // divide alpha by the rank's square root, not by the rank

  double scale() const;
};

struct Tuning {
  // Searched for in tensor names. Under LoRA, a module whose weight matches gets no adapter.
  std::vector<std::string> freeze;
  std::optional<LoraOptions> lora;
  bool quantize = false;  // the layers' frozen linear weights
  bool inference = false;

  bool freezes_some() const { return lora || !freeze.empty(); }
};

// An adapter's two tensors are named after its module: <module>.lora_A.weight and so on.
constexpr std::string_view kLoraDown = ".lora_A.weight";
constexpr std::string_view kLoraUp = ".lora_B.weight";

// The module that a tensor adapts, if it is an adapter's.
std::optional<std::string> adapted_module(std::string_view tensor);

// It belongs to one model, and keeps track of what its patterns have matched.
class TuningPlan {
 public:
  explicit TuningPlan(Tuning options);

  // For a tensor of the base model.
  bool trains(const std::string& tensor);
  bool quantizes(const std::string& weight);
  // Null if the linear module gets no adapter.
  const LoraOptions* adapter_for(const std::string& module);

  // Call once the model is built. Throws InputError for a setting that had no effect.
  void check_everything_matched() const;

 private:
  bool is_frozen_by_pattern(const std::string& tensor);

  Tuning options_;
  std::vector<Regex> freeze_;
  std::set<std::string> matched_patterns_;
  std::set<std::string> matched_targets_;
  std::set<std::string> module_kinds_;  // for messages
  std::string example_tensor_;
  bool trains_any_ = false;
  bool quantizes_any_ = false;
};

}  // namespace zerotrain
