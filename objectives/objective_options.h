// The objectives that a run can choose, and what the rest of zerotrain may know of each. Code
// outside this folder goes by the traits, never by the kind.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "generation/settings.h"
#include "objectives/rewards/reward_spec.h"

namespace zerotrain {

// Checkpoints record these numbers, as part of the fingerprint of the held-out loss.
enum class ObjectiveKind : uint8_t { kSft, kDpo, kIpo, kSimpo, kGrpo, kDistill, kApoZero };

struct ObjectiveTraits {
  const char* name = "";         // the value of --objective
  bool takes_pairs = false;      // each record has a chosen answer and a rejected one
  bool takes_reference = false;  // it compares the model with a frozen one
  bool takes_margin = false;     // --simpo-gamma applies
  bool takes_rewards = false;    // it scores the model's own answers to prompts
  bool takes_teacher = false;
  std::optional<double> beta;  // the default, if --beta applies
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
  bool has_common_prefixes() const { return takes_pairs || takes_rewards; }
  // Whether --reference applies.
  bool may_have_reference() const { return takes_reference || takes_rewards; }
};

// The traits of every objective, in the order of ObjectiveKind.
const std::vector<ObjectiveTraits>& all_objectives();

inline const ObjectiveTraits& traits_of(ObjectiveKind kind) {
  return all_objectives().at(static_cast<size_t>(kind));
}

// GRPO's settings. The enums are in the order of their flags' choices.
struct PolicyOptions {
  // What divides the sum of the tokens' losses.
  enum class Normalisation : uint8_t {
    kAllTokens,   // the step's tokens, as in DAPO
    kConstant,    // the answers times --max-new-tokens, as in Dr. GRPO
    kEachAnswer,  // each answer's own tokens, and then the answers
  };
  // Whose rewards' standard deviation divides the advantages.
  enum class Scaling : uint8_t { kGroup, kBatch, kNone };

  Normalisation normalisation = Normalisation::kAllTokens;
  Scaling scaling = Scaling::kGroup;
  double clip_below = 0;
  double clip_above = 0;
  int64_t iterations = 1;  // updates on each batch of answers
  bool masks_cut_off = false;
};

struct ObjectiveOptions {
  const ObjectiveTraits& traits() const { return traits_of(kind); }
  // Two sets of options have the same fingerprint if their held-out metrics can be compared.
  std::string fingerprint() const;
  const char* sample_name() const {
    return rollouts ? "prompt" : traits().takes_pairs ? "pair" : "sample";
  }
  // Whether each step compares the model's answers with a reference's.
  bool has_kl_term() const { return traits().takes_rewards && beta > 0; }

  ObjectiveKind kind = ObjectiveKind::kSft;
  double beta = 0;
  double margin = 0;
  bool shares_prefixes = false;
  std::optional<GenerationSettings> rollouts;  // set if the model writes its own answers
  double temperature = 1;                      // divides the logits in the loss
  std::vector<RewardSpec> rewards;
  PolicyOptions policy;
  bool reverse_divergence = false;  // KL(student || teacher)
};

}  // namespace zerotrain
