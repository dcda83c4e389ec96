#include "objectives/grpo_source.h"

#include <ATen/ops/cat.h>

#include <cmath>

#include "device/timeline.h"
#include "generation/dispatch.h"

namespace zerotrain {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SampleSize, sequences, tokens, targets, squared_lengths)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WeighedAnswer, ids, advantage, sampled, reference)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GrpoSource::Experience::Group, prompt, answers)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GrpoSource::Experience, place, first_step, groups,
                                   unmasked_tokens, loss_denominator, size, metrics)

namespace {

constexpr const char* kNoSignalRemedy =
    "GRPO learns only from differences between the rewards of one prompt's answers. Read some "
    "answers with --log-completions, and check that the reward gives them numbers, and not only "
    "None. If they are cut off, raise --max-new-tokens, since --mask-truncated-completions leaves "
    "those out. If all are wrong or all are right, choose other prompts";

Metrics reward_metrics(const ScoredAnswers& scored, int64_t group_size) {
  const auto [mean, deviation] = RewardSpread::of(scored.totals);
  double uniform = 0;
  for (int64_t first = 0; first < std::ssize(scored.totals); first += group_size)
    uniform += RewardSpread::of(std::span(scored.totals).subspan(first, group_size)).deviation == 0
                   ? 1
                   : 0;
  Metrics metrics = {{"reward", mean},
                     {"reward_std", deviation},
                     {"frac_reward_zero_std", uniform * static_cast<double>(group_size) /
                                                  static_cast<double>(scored.totals.size())}};
  for (const auto& [name, rewards] : scored.by_reward)
    metrics["rewards/" + name] = RewardSpread::of(rewards).mean;
  for (const auto& [name, value] : scored.metrics) metrics["logged/" + name] = value;
  return metrics;
}

void add_rewards_to(std::vector<Json>& lines, const ScoredAnswers& scored,
                    std::span<const double> advantages) {
  for (size_t i = 0; i < lines.size(); ++i) {
    lines[i].update({{"reward", scored.totals[i]}, {"advantage", advantages[i]}});
    for (const auto& [name, rewards] : scored.by_reward) lines[i]["rewards"][name] = rewards[i];
    for (const auto& [name, values] : scored.columns)
      lines[i]["logged"][name] = Json::accept(values[i]) ? Json::parse(values[i]) : Json(values[i]);
  }
}

}  // namespace

GrpoSource::GrpoSource(ObjectiveOptions options, BatchPlan batches, Rollouts rollouts, Parts parts,
                       std::string_view state)
    : options_(std::move(options)),
      batches_(batches),
      rollouts_(std::move(rollouts)),
      parts_(parts) {
  if (state.empty()) return;
  const Json saved = Json::from_cbor(state);
  has_had_signal_ = saved.at("has_had_signal");
  // Its answers may lack the log-probabilities that other options need.
  if (saved.contains("experience") && saved.at("has_kl_term") == options_.has_kl_term())
    experience_ = saved["experience"].get<Experience>();
}

std::string GrpoSource::state() const {
  Json saved = {{"has_had_signal", has_had_signal_}, {"has_kl_term", options_.has_kl_term()}};
  if (updates_so_far() > 0) saved["experience"] = experience_.value();
  std::string bytes;
  Json::to_cbor(saved, bytes);
  return bytes;
}

void check_there_was_a_signal(std::string_view state) {
  if (state.empty() || Json::from_cbor(state).at("has_had_signal") == true) return;
  throw DivergenceError(
      "no model was written, since no prompt ever gave a signal to learn from. {}",
      kNoSignalRemedy);
}

// A run without any signal is warned after 8 prompts, and again whenever their number has grown
// eightfold. One that has had a signal is warned only after a long time without one.
void GrpoSource::count_signal(std::span<const double> advantages) {
  const bool has_signal =
      std::ranges::any_of(experience_.value().groups, [](const Experience::Group& group) {
        return std::ranges::any_of(
            group.answers, [](const WeighedAnswer& answer) { return answer.advantage != 0; });
      });
  has_had_signal_ |= has_signal;
  const int64_t before = groups_without_signal_;
  groups_without_signal_ =
      has_signal ? 0 : before + std::ssize(advantages) / options_.rollouts.value().answers;
  int64_t threshold = has_had_signal_ ? 512 : 8;
  while (threshold <= before) threshold *= 8;
  if (groups_without_signal_ >= threshold)
    parts_.log.warning(formatted("the last {} gave no signal to learn from. {}",
                                 counted(groups_without_signal_, "prompt"), kNoSignalRemedy));
}

std::optional<int64_t> GrpoSource::updates_so_far() const {
  if (!experience_ || steps_done() - experience_->first_step >= options_.policy.iterations)
    return std::nullopt;
  return steps_done() - experience_->first_step;
}

// An answer without an advantage needs no pass unless there is a KL term, but its tokens still
// count in the denominator.
GrpoSource::Experience GrpoSource::experience_of(std::span<const AnsweredPrompt> prompts,
                                                 std::span<const double> advantages) const {
  Experience experience{.first_step = steps_done()};
  auto advantage = advantages.begin();
  for (const AnsweredPrompt& prompt : prompts) {
    Experience::Group group{prompt.ids};
    for (const AnsweredPrompt::Answer& answer : prompt.answers) {
      const double own = *advantage++;
      if (options_.policy.masks_cut_off && !answer.ended) continue;
      experience.unmasked_tokens += std::ssize(answer.ids);
      if (own != 0 || options_.has_kl_term()) group.answers.push_back({answer.ids, own});
    }
    if (!group.answers.empty()) experience.groups.push_back(std::move(group));
  }
  using enum PolicyOptions::Normalisation;
  const int64_t limit = options_.rollouts.value().max_new_tokens.value();
  const PolicyOptions::Normalisation kind = options_.policy.normalisation;
  experience.loss_denominator = kind == kAllTokens
                                    ? std::max<int64_t>(experience.unmasked_tokens, 1)
                                    : std::ssize(advantages) * (kind == kConstant ? limit : 1);
  return experience;
}

std::vector<Pass> GrpoSource::passes(
    const std::function<void(TokenBatch&, std::span<WeighedAnswer* const>)>& finish) {
  std::vector<AnswerTokens> tokens;
  std::vector<WeighedAnswer*> answers;
  for (Experience::Group& group : experience_.value().groups) {
    for (WeighedAnswer& answer : group.answers) {
      tokens.push_back({group.prompt, answer.ids});
      answers.push_back(&answer);
    }
  }
  const int rank = parts_.engine.mesh().position().samples.rank;
  return passes_of_answers(tokens, batches_, rank, options_.shares_prefixes,
                           [&](const AnswerTile& tile) {
                             TokenBatch batch = TokenBatch::of(tile.sequences, tile.groups);
                             batch.temperature = options_.temperature;
                             std::vector<WeighedAnswer*> own;
                             own.reserve(tile.answers.size());
                             for (const int64_t index : tile.answers) own.push_back(answers[index]);
                             finish(batch, own);
                             return batch.as_batch();
                           });
}

// The scores come from the same passes that training will run, so that both round alike. Every rank
// gets all of them, so that a checkpoint can go on under another layout.
void GrpoSource::score_with(EngineCore& engine, bool without_adapters,
                            std::vector<float> WeighedAnswer::* field) {
  std::vector<WeighedAnswer*> own;
  Tensors outputs;
  for (const Pass& pass : passes([&](TokenBatch& batch, std::span<WeighedAnswer* const> answers) {
         batch.without_adapters = without_adapters;
         batch.objective = [](const at::Tensor& log_probabilities,
                              const BlockContext& /*context*/) { return log_probabilities; };
         own.insert(own.end(), answers.begin(), answers.end());
       })) {
    for (const Tensors& of_tile : engine.infer(pass)) outputs.push_back(of_tile.front());
  }
  const at::Tensor on_host = at::cat(outputs).cpu();
  const float* next = on_host.data_ptr<float>();
  for (WeighedAnswer* answer : own) {
    (answer->*field).assign(next, next + answer->ids.size());
    next += answer->ids.size();
  }

  Json scored = Json::array();
  std::vector<std::vector<float>*> all;
  for (Experience::Group& group : experience_.value().groups) {
    for (WeighedAnswer& answer : group.answers) {
      if (!(answer.*field).empty() && engine.mesh().position().leads())
        scored.push_back({all.size(), answer.*field});
      all.push_back(&(answer.*field));
    }
  }
  for (const Json& of_rank : exchange_json(engine.job(), scored)) {
    for (const Json& entry : of_rank) entry[1].get_to(*all[entry[0]]);
  }
}

StepBatch GrpoSource::gather_experience(std::span<const int64_t> prompts) {
  double last = seconds_now();
  const auto lap = [&] { return seconds_now() - std::exchange(last, seconds_now()); };
  const std::vector<AnsweredPrompt> answered = rollouts_.answer(batches_.dataset(), prompts);
  StepBatch step = describe_answers(answered, /*with_lines=*/rollouts_.is_on_first_rank());
  const double generation_seconds = lap();

  const int64_t group_size = options_.rollouts.value().answers;
  const ScoredAnswers scored = parts_.rewards.score({answered, steps_done(), parts_.total_steps});
  const std::vector<double> advantages =
      advantages_of(scored.totals, group_size, options_.policy.scaling);
  add_rewards_to(step.completions, scored, advantages);
  experience_ = experience_of(answered, advantages);
  experience_->size = step;
  experience_->metrics = reward_metrics(scored, group_size);
  experience_->metrics.merge(step.metrics);
  count_signal(advantages);
  const double reward_seconds = lap();

  if (options_.policy.iterations > 1)
    score_with(parts_.engine, /*without_adapters=*/false, &WeighedAnswer::sampled);
  if (options_.has_kl_term()) {
    const bool is_base = parts_.reference == nullptr;
    score_with(is_base ? parts_.engine : *parts_.reference, is_base, &WeighedAnswer::reference);
  }
  step.metrics = {
      {"generation_s", generation_seconds}, {"reward_s", reward_seconds}, {"logprobs_s", lap()}};
  step.model_seconds = generation_seconds + step.metrics["logprobs_s"];
  return step;
}

StepBatch GrpoSource::next(DataPosition& position) {
  DataPosition after = position;
  const std::vector<int64_t> prompts = batches_.take(after);
  const std::string place = Json{batches_.dataset().fingerprint(), prompts}.dump();
  const bool is_new = !updates_so_far() || experience_.value().place != place;
  StepBatch step =
      is_new ? gather_experience(prompts)
             : StepBatch{.metrics = {{"generation_s", 0}, {"reward_s", 0}, {"logprobs_s", 0}}};
  Experience& experience = experience_.value();
  experience.place = place;
  static_cast<SampleSize&>(step) = experience.size;
  step.loss_denominator = experience.loss_denominator;
  step.sample_count = std::ssize(prompts);
  step.metrics.insert(experience.metrics.begin(), experience.metrics.end());
  step.passes = passes([&](TokenBatch& batch, std::span<WeighedAnswer* const> answers) {
    set_policy_loss(batch, answers, options_);
  });
  if (updates_so_far() == options_.policy.iterations - 1) position = after;
  return step;
}

Metrics GrpoSource::metrics_of(const StepBatch& /*step*/,
                               std::span<const double> accumulators) const {
  return policy_metrics(accumulators, experience_.value().unmasked_tokens, options_);
}

std::optional<Metrics> GrpoSource::evaluate(EngineCore& /*engine*/, const StopCheck& stops) {
  ScoredAnswers all;
  double tokens = 0;
  double cut_off = 0;
  for (DataPosition position; position.epoch == 0;) {
    if (stops()) return std::nullopt;
    const std::vector<AnsweredPrompt> answered =
        rollouts_.answer(batches_.dataset(), batches_.take(position));
    const ScoredAnswers scored = parts_.rewards.score({answered, steps_done(), parts_.total_steps});
    all.totals.insert(all.totals.end(), scored.totals.begin(), scored.totals.end());
    for (const auto& [name, rewards] : scored.by_reward)
      std::ranges::copy(rewards, std::back_inserter(all.by_reward[name]));
    const StepBatch described = describe_answers(answered, /*with_lines=*/false);
    tokens += static_cast<double>(described.targets);
    cut_off += described.metrics.at("frac_cut_off") * static_cast<double>(described.sequences);
  }
  const auto answers = static_cast<double>(all.totals.size());
  Metrics metrics = reward_metrics(all, options_.rollouts.value().answers);
  metrics.insert(
      {{"mean_completion_length", tokens / answers}, {"frac_cut_off", cut_off / answers}});
  return metrics;
}

}  // namespace zerotrain
