// Which weights a run trains, which get an adapter, which are kept in 4 bits, and which multiply in
// FP8.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/regex.h"

namespace zerotrain {

// The tokens whose rows train, by the name of the embedding or of a head that is not tied.
using TokenRowIds = std::map<std::string, std::vector<int64_t>>;

struct LoraOptions {
  int64_t rank = 8;
  double alpha = 16;
  // Module names, or their ends after a dot, as in PEFT. Empty means every linear module of the
  // layers.
  std::vector<std::string> targets;
  bool rank_stabilized = false;  // divide alpha by the rank's square root, not by the rank
  double dropout = 0;
  // PEFT's modules_to_save: the ends of the names of modules that train in full.
  std::vector<std::string> saved_modules;
  TokenRowIds token_rows;
  // Doubles the rank and alpha of the experts' fused gate and up projection.
  bool doubles_fused_rank = false;

  double scale() const;
  // The scale for the adapter of `tensor`, one of the experts' stacked tensors.
  double scale_of(std::string_view tensor) const;
  // The one of `saved_modules` that holds the tensor; null if none does.
  const std::string* saved_module_of(std::string_view tensor) const;
};

struct Tuning {
  // Regular expressions that are searched for in tensor names. Under LoRA, a module whose weight
  // matches gets no adapter.
  std::vector<std::string> freeze;
  std::optional<LoraOptions> lora;
  bool quantize = false;  // keep the layers' frozen linear weights in 4 bits
  bool inference = false;
  bool fp8 = false;  // train with the layers' linear modules in FP8

  bool freezes_some() const { return lora || !freeze.empty(); }
};

// An adapter's two tensors are named after its module: <module>.lora_A.weight and so on. A projects
// down to the rank, and B back up.
constexpr std::string_view kLoraDown = ".lora_A.weight";
constexpr std::string_view kLoraUp = ".lora_B.weight";
// Despite PEFT's name for them, trainable tokens replace the table's rows, and are not added to
// them.
constexpr std::string_view kTokenRows = ".token_adapter.trainable_tokens_delta";

// The last part of a module's name, such as "q_proj".
std::string kind_of(const std::string& module);
// The linear module that a tensor adapts, if the tensor is a LoRA matrix.
std::optional<std::string> adapted_module(std::string_view tensor);
// The embedding or the head whose rows a tensor replaces, if the tensor holds trainable tokens.
std::optional<std::string> module_of_token_rows(std::string_view tensor);

// Applies a Tuning to one model, and keeps track of what its patterns have matched.
class TuningPlan {
 public:
  explicit TuningPlan(Tuning options);

  bool freezes_some() const { return options_.freezes_some(); }
  bool uses_fp8() const { return options_.fp8; }
  // Whether a tensor of the base model trains.
  bool trains(const std::string& tensor);
  bool quantizes(const std::string& weight);
  // Whether a LoRA target is the module's full name, as the targets of a stored adapter are.
  bool names_in_full(const std::string& module) const;
  // The options of a linear module's adapter, or null if it gets none.
  const LoraOptions* adapter_for(const std::string& module);
  // The options of the adapter of a stacked expert tensor, or null if it gets none. The targets may
  // name `tensor` itself, or all of its `parts`.
  const LoraOptions* adapter_for_experts(const std::string& tensor,
                                         const std::vector<std::string>& parts);
  // The ids of the trainable tokens of the embedding or the head. Empty if the module trains in
  // full, or if --freeze names it.
  std::vector<int64_t> token_rows_of(const std::string& module);

  // Call once the model is built. Throws InputError for a setting that had no effect.
  void check_everything_matched() const;

 private:
  bool is_frozen_by_pattern(const std::string& tensor);
  bool is_target(const std::string& module);
  const LoraOptions* adapter_unless_trained(const std::string& weight);

  Tuning options_;
  std::vector<Regex> freeze_;
  std::set<std::string> matched_patterns_;
  std::set<std::string> matched_targets_;
  std::set<std::string> matched_saved_modules_;
  std::set<std::string> module_kinds_;  // for messages
  std::string example_tensor_;
  bool trains_any_ = false;
  bool quantizes_any_ = false;
};

}  // namespace zerotrain
