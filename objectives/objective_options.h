// The objectives that a run can choose, and what the rest of zerotrain may know of each. Code
// outside this folder goes by the traits, never by the kind.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace zerotrain {

// Checkpoints record these numbers, as part of the fingerprint of the held-out loss.
enum class ObjectiveKind : uint8_t { kSft, kDpo, kIpo, kSimpo };

struct ObjectiveTraits {
  const char* name = "";         // the value of --objective
  bool takes_pairs = false;      // each record has a chosen answer and a rejected one
  bool takes_reference = false;  // it compares the model with a frozen one
  bool takes_margin = false;     // --simpo-gamma applies
  std::optional<double> beta;    // the default, if --beta applies
  // The objective compares log-probabilities, which dropout and the MoE load-balancing loss would
  // disturb.
  bool needs_exact_log_probabilities = false;
  bool has_step_metrics = false;  // it uses kObjectiveAccumulators in training too
  bool has_perplexity = false;    // its loss is the cross-entropy of a token

  // The default learning rates, if the objective has its own.
  struct LearningRates {
    double full = 0;
    double lora = 0;
  };
  std::optional<LearningRates> learning_rates;

  int64_t sequences_per_record() const { return takes_pairs ? 2 : 1; }
  const char* sample_name() const { return takes_pairs ? "pair" : "sample"; }
};

// The traits of every objective, in the order of ObjectiveKind.
const std::vector<ObjectiveTraits>& all_objectives();

inline const ObjectiveTraits& traits_of(ObjectiveKind kind) {
  return all_objectives().at(static_cast<size_t>(kind));
}

struct ObjectiveOptions {
  const ObjectiveTraits& traits() const { return traits_of(kind); }
  // Two sets of options have the same fingerprint if their losses can be compared.
  std::string fingerprint() const;

  ObjectiveKind kind = ObjectiveKind::kSft;
  double beta = 0;
  double margin = 0;
};

}  // namespace zerotrain
