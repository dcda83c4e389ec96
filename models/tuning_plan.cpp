#include "models/tuning_plan.h"

#include <cmath>

#include "core/error.h"

namespace zerotrain {

double LoraOptions::scale() const {
  return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
}

std::optional<std::string> adapted_module(std::string_view tensor) {
  for (const std::string_view suffix : {kLoraDown, kLoraUp}) {
    if (tensor.ends_with(suffix))
      return std::string(tensor.substr(0, tensor.size() - suffix.size()));
  }
  return std::nullopt;
}

TuningPlan::TuningPlan(Tuning options) : options_(std::move(options)) {
  for (const std::string& pattern : options_.freeze) freeze_.emplace_back(pattern, "--freeze");
}

bool TuningPlan::is_frozen_by_pattern(const std::string& tensor) {
  bool frozen = false;
  for (size_t i = 0; i < freeze_.size(); ++i) {
    if (!freeze_[i].find_nonempty(tensor)) continue;
    matched_patterns_.insert(options_.freeze[i]);
    frozen = true;
  }
  return frozen;
}

bool TuningPlan::trains(const std::string& tensor) {
  const bool trained = !is_frozen_by_pattern(tensor) && !options_.lora;
  trains_any_ |= trained;
  return trained;
}

bool TuningPlan::quantizes(const std::string& weight) {
  const bool quantized = options_.quantize && (options_.inference || !trains(weight));
  quantizes_any_ |= quantized;
  return quantized;
}

const LoraOptions* TuningPlan::adapter_for(const std::string& module) {
  if (example_tensor_.empty()) example_tensor_ = module + ".weight";
  module_kinds_.insert(module.substr(module.rfind('.') + 1));
  if (!options_.lora) return nullptr;
  bool targeted = options_.lora->targets.empty();
  for (const std::string& target : options_.lora->targets) {
    if (module != target && !module.ends_with("." + target)) continue;
    matched_targets_.insert(target);
    targeted = true;
  }
  if (!targeted || is_frozen_by_pattern(module + ".weight")) return nullptr;
  trains_any_ = true;
  return &*options_.lora;
}

void TuningPlan::check_everything_matched() const {
  for (const std::string& pattern : options_.freeze) {
    if (!matched_patterns_.contains(pattern)) {
      throw InputError("--freeze \"{}\" matches no tensor. It is searched for in names such as {}",
                       pattern, example_tensor_);
    }
  }
  for (const std::string& target : options_.lora.value_or(LoraOptions()).targets) {
    if (!matched_targets_.contains(target)) {
      throw InputError("the LoRA target {} is no linear module of this model's layers; use {}",
                       target, alternatives({module_kinds_.begin(), module_kinds_.end()}));
    }
  }
  if (!trains_any_) throw InputError("--freeze leaves nothing to train; use a narrower pattern");
  if (options_.quantize && !quantizes_any_) {
    throw InputError(
        "--quantize-base applies to the layers' frozen weights, and none is frozen; add "
        "--lora-rank 16");
  }
}

}  // namespace zerotrain
