#include "objectives/objective_options.h"

#include "core/json.h"

namespace zerotrain {
namespace {

ObjectiveTraits preference(const char* name, double beta, bool takes_reference) {
  return {.name = name,
          .takes_pairs = true,
          .takes_reference = takes_reference,
          .takes_margin = !takes_reference,
          .beta = beta,
          .needs_exact_log_probabilities = true,
          .has_step_metrics = true,
          .learning_rates = {{.full = 1e-6, .lora = 1e-5}}};
}

}  // namespace

// The defaults are TRL's.
const std::vector<ObjectiveTraits>& all_objectives() {
  static const std::vector<ObjectiveTraits> kAll = {
      {.name = "sft", .has_perplexity = true},
      preference("dpo", /*beta=*/0.1, /*takes_reference=*/true),
      preference("ipo", /*beta=*/0.1, /*takes_reference=*/true),
      preference("simpo", /*beta=*/2, /*takes_reference=*/false),
      {.name = "grpo",
       .takes_rewards = true,
       .beta = 0,
       .needs_exact_log_probabilities = true,
       .has_step_metrics = true,
       .learning_rates = {{.full = 1e-6, .lora = 1e-5}}},
      {.name = "distill", .takes_teacher = true},
      preference("apo_zero", /*beta=*/0.1, /*takes_reference=*/true)};
  return kAll;
}

std::string ObjectiveOptions::fingerprint() const {
  if (kind == ObjectiveKind::kSft) return Json().dump();
  if (traits().takes_pairs) return Json{kind, beta, margin}.dump();
  Json all = {kind, temperature, reverse_divergence};
  for (const RewardSpec& reward : rewards) all.push_back({reward.name, reward.weight});
  if (rollouts) all.push_back(rollouts->max_new_tokens.value());
  return all.dump();
}

}  // namespace zerotrain
