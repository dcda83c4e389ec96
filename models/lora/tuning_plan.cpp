#include "models/lora/tuning_plan.h"

#include <cmath>
#include <functional>
#include <numbers>

#include "core/error.h"
#include "models/spec/layer_spec.h"

namespace zerotrain {

double LoraOptions::scale() const {
  return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
}

double LoraOptions::scale_of(std::string_view tensor) const {
  const bool is_doubled = doubles_fused_rank && tensor.ends_with(kGatedExpertsInput);
  return is_doubled && rank_stabilized ? std::numbers::sqrt2 * scale() : scale();
}

// As in PEFT, a name matches only full components of the path: "norm" does not match
// "input_layernorm".
const std::string* LoraOptions::saved_module_of(std::string_view tensor) const {
  const auto found = std::ranges::find_if(saved_modules, [&](const std::string& name) {
    return tensor.starts_with(name + '.') ||
           tensor.find('.' + name + '.') != std::string_view::npos;
  });
  return found == saved_modules.end() ? nullptr : &*found;
}

std::string kind_of(const std::string& module) { return module.substr(module.rfind('.') + 1); }

std::optional<std::string> module_of_token_rows(std::string_view tensor) {
  if (!tensor.ends_with(kTokenRows)) return std::nullopt;
  return std::string(tensor.substr(0, tensor.size() - kTokenRows.size()));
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
    if (!freeze_[i].is_found_in(tensor)) continue;
    matched_patterns_.insert(options_.freeze[i]);
    frozen = true;
  }
  return frozen;
}

bool TuningPlan::trains(const std::string& tensor) {
  const std::string* saved = options_.lora ? options_.lora->saved_module_of(tensor) : nullptr;
  const bool frozen = is_frozen_by_pattern(tensor);
  if (saved != nullptr && frozen) {
    throw InputError("--modules-to-save {} and --freeze both name {}; keep one", *saved, tensor);
  }
  if (saved != nullptr) matched_saved_modules_.insert(*saved);
  const bool trained = saved != nullptr || (!frozen && !options_.lora);
  trains_any_ |= trained;
  return trained;
}

bool TuningPlan::quantizes(const std::string& weight) {
  const bool quantized =
      options_.quantize && ((options_.inference && !options_.lora) || !trains(weight));
  quantizes_any_ |= quantized;
  return quantized;
}

bool TuningPlan::names_in_full(const std::string& module) const {
  return options_.lora && std::ranges::count(options_.lora->targets, module) > 0;
}

bool TuningPlan::is_target(const std::string& module) {
  if (!options_.lora) return false;
  bool targeted = options_.lora->targets.empty();
  for (const std::string& target : options_.lora->targets) {
    if (module != target && !module.ends_with("." + target)) continue;
    matched_targets_.insert(target);
    targeted = true;
  }
  return targeted;
}

const LoraOptions* TuningPlan::adapter_unless_trained(const std::string& weight) {
  if (is_frozen_by_pattern(weight) || trains(weight)) return nullptr;
  trains_any_ = true;
  return &options_.lora.value();
}

const LoraOptions* TuningPlan::adapter_for(const std::string& module) {
  if (example_tensor_.empty()) example_tensor_ = module + ".weight";
  module_kinds_.insert(kind_of(module));
  return is_target(module) ? adapter_unless_trained(module + ".weight") : nullptr;
}

const LoraOptions* TuningPlan::adapter_for_experts(const std::string& tensor,
                                                   const std::vector<std::string>& parts) {
  module_kinds_.insert(kind_of(tensor));
  const auto named = std::ranges::count_if(parts, std::bind_front(&TuningPlan::is_target, this));
  if (!is_target(tensor) && named < std::ssize(parts)) {
    if (named == 0) return nullptr;
    throw InputError(
        "the experts' {} and {} share one adapter, so --lora-targets must name both or neither",
        kind_of(parts.front()), kind_of(parts.back()));
  }
  const LoraOptions* lora = adapter_unless_trained(tensor);
  if (lora != nullptr && lora->dropout > 0) {
    throw InputError(
        "--lora-dropout cannot apply to the experts, since PEFT loads no such adapter. Leave it "
        "out, or give --lora-targets q_proj,k_proj,v_proj,o_proj");
  }
  return lora;
}

std::vector<int64_t> TuningPlan::token_rows_of(const std::string& module) {
  if (!options_.lora || !options_.lora->token_rows.contains(module)) return {};
  const std::string weight = module + ".weight";
  if (is_frozen_by_pattern(weight) || trains(weight)) return {};
  return options_.lora->token_rows.at(module);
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
      throw InputError("the LoRA target {} matches no linear module of this model's layers; use {}",
                       target, alternatives({module_kinds_.begin(), module_kinds_.end()}));
    }
  }
  for (const std::string& name : options_.lora.value_or(LoraOptions()).saved_modules) {
    if (!matched_saved_modules_.contains(name)) {
      throw InputError(
          "--modules-to-save {} matches no module of this model, or only one inside another listed "
          "module. Give the end of a module's name, as in lm_head",
          name);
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
