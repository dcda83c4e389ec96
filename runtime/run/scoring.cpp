#include "runtime/run/scoring.h"

#include <ATen/ops/cat.h>

#include <cmath>
#include <cstring>

#include "models/tallies.h"

namespace zerotrain {
namespace {

// Each look for a stop costs a wait for the device and for the other ranks.
constexpr size_t kPassesBetweenStopChecks = 8;

bool is_scored(const PairScores& scores) { return !std::isnan(scores[0]); }

Grouping for_evaluation(Grouping grouping) {
  grouping.shape.accumulation = kEvaluatedAtOnce;
  grouping.samples.reset();
  return grouping;
}

// Of each pair's chosen answer, and of its rejected one.
std::vector<int64_t> targets_of(std::span<const int64_t> pairs, const Dataset& dataset) {
  std::vector<int64_t> targets;
  for (const int64_t pair : pairs)
    std::ranges::copy(dataset.targets_of_answers(pair), std::back_inserter(targets));
  return targets;
}

struct ScoredPair {
  double number = -1;
  PairScores scores{};
};

// Those of all ranks, each of which has at most `most`.
std::vector<ScoredPair> gather(const at::Tensor& scores, std::span<const int64_t> numbers,
                               int64_t most, EngineCore& engine) {
  Communicator& world = engine.mesh().world();
  std::vector<ScoredPair> all(most * world.size());
  const auto values = scores.accessor<double, 2>();
  for (int64_t i = 0; i < std::ssize(numbers); ++i)
    all[most * world.rank() + i] = {static_cast<double>(numbers[i]), {values[i][0], values[i][1]}};
  const at::Tensor on_host = host_view(all.data(), 3 * std::ssize(all), DType::kFp64);
  const Buffer shared(sent_to(engine.ledger().device().aten(), on_host.clone()));
  world.all_gather(shared, shared.slice(even_share(shared.size(), world.size(), world.rank())));
  shared.wait();
  on_host.copy_(shared.tensor());
  return all;
}

}  // namespace

Scoring::Scoring(const RunPlan& plan, const Dataset& dataset) : plan_(plan), dataset_(dataset) {
  if (const std::optional<Preference>& preference = plan.placement.preference)
    reference_.assign(dataset.size(), {preference->needs_reference() ? NAN : 0, 0});
}

BatchPlan Scoring::steps(std::optional<uint64_t> shuffle_seed) const {
  return {dataset_, plan_.grouping(), plan_.placement.stored.architecture.width, shuffle_seed};
}

BatchPlan Scoring::in_order() const {
  return {dataset_, for_evaluation(plan_.grouping()), plan_.placement.stored.architecture.width,
          std::nullopt};
}

int64_t Scoring::steps_in_order() const {
  return ceil_div(dataset_.size(), for_evaluation(plan_.grouping()).shape.global_batch());
}

StepData Scoring::deal_out(const BatchPlan& batches, std::span<const int64_t> samples) const {
  const std::optional<Preference>& preference = plan_.placement.preference;
  return batches.deal_out(samples, plan_.placement.grid.data_rank,
                          [&](std::span<const int64_t> own, std::span<const Sequence> sequences) {
                            if (!preference) return training_batch(sequences);
                            std::vector<PairScores> scores;
                            for (const int64_t pair : own) scores.push_back(reference_[pair]);
                            return preference_batch(sequences, targets_of(own, dataset_), scores,
                                                    *preference);
                          });
}

int64_t Scoring::terms_in(const SampleSize& size) const {
  return plan_.placement.preference ? samples_in(size) : size.targets;
}

Metrics Scoring::figures_of(const EngineCore& engine, const SampleSize& step) const {
  Metrics figures =
      read_experts_tallies(plan_.placement.stored.architecture, engine.tallies(), step.targets);
  if (plan_.placement.preference) figures.merge(read_rewards(engine.tallies(), terms_in(step)));
  return figures;
}

std::optional<Metrics> Scoring::evaluate(EngineCore& engine, const StopCheck& stops) const {
  const BatchPlan batches = in_order();
  double loss = 0;
  std::array<double, kRewardTallies.end> tallies{};
  for (DataPosition position; position.epoch == 0;) {
    const StepData step = deal_out(batches, batches.take(position));
    const size_t at_once = stops ? kPassesBetweenStopChecks : step.passes.size();
    for (std::span passes(step.passes); !passes.empty();) {
      if (stops && stops()) return std::nullopt;
      const size_t count = std::min(at_once, passes.size());
      loss += engine.evaluate(passes.first(count));
      std::ranges::transform(tallies, engine.tallies(), tallies.begin(), std::plus());
      passes = passes.subspan(count);
    }
  }
  const int64_t terms = terms_in(dataset_.total());
  Metrics figures = {{"loss", loss / static_cast<double>(terms)}};
  figures.merge(plan_.placement.preference
                    ? read_rewards(tallies, terms)
                    : Metrics{{"token_accuracy",
                               tallies[kLikeliestTally.begin] / static_cast<double>(terms)}});
  return figures;
}

std::vector<DataPosition> Scoring::steps_with_unscored_pairs(const Steps& steps) const {
  std::vector<bool> covered(reference_.size());
  std::transform(reference_.begin(), reference_.end(), covered.begin(), is_scored);
  int64_t left = std::count(covered.begin(), covered.end(), false);
  std::vector<DataPosition> found;
  DataPosition next = steps.first;
  for (int64_t step = 0; step < steps.count && left > 0; ++step) {
    const DataPosition position = next;
    const int64_t left_before = left;
    for (const int64_t pair : steps.batches.take(next)) {
      if (!covered[pair]) --left;
      covered[pair] = true;
    }
    if (left < left_before) found.push_back(position);
  }
  return found;
}

// In the very passes that training will make, so that both round alike.
bool Scoring::score_with_reference(EngineCore& engine, const Steps& steps, const StopCheck& stops) {
  const GridPosition& grid = plan_.placement.grid;
  for (DataPosition position : steps_with_unscored_pairs(steps)) {
    if (stops && stops()) return false;
    std::vector<int64_t> own;
    const StepData step = steps.batches.deal_out(
        steps.batches.take(position), grid.data_rank,
        [&](std::span<const int64_t> pairs, std::span<const Sequence> sequences) {
          own.insert(own.end(), pairs.begin(), pairs.end());
          return scoring_batch(sequences, targets_of(pairs, dataset_));
        });
    Tensors scores;
    for (const Pass& pass : step.passes) {
      for (const Tensors& outputs : engine.infer(pass)) scores.push_back(outputs[0]);
    }
    const int64_t most = step.pairs;
    for (const ScoredPair& scored : gather(at::cat(scores).cpu(), own, most, engine)) {
      const auto pair = static_cast<int64_t>(scored.number);
      if (pair < 0 || is_scored(reference_[pair])) continue;
      if (!std::isfinite(scored.scores[0] + scored.scores[1]))
        throw DivergenceError(
            "the reference's log-probabilities are not finite. Check its weights, or try --dtype "
            "bf16 or fp32");
      reference_[pair] = scored.scores;
    }
  }
  return true;
}

std::string Scoring::reference_bytes() const {
  return {reinterpret_cast<const char*>(reference_.data()), std::span(reference_).size_bytes()};
}

void Scoring::restore_reference(std::string_view bytes) {
  if (bytes.size() != std::span(reference_).size_bytes()) return;
  for (size_t pair = 0; pair < reference_.size(); ++pair) {
    if (!is_scored(reference_[pair]))
      std::memcpy(&reference_[pair], &bytes[pair * sizeof(PairScores)], sizeof(PairScores));
  }
}

}  // namespace zerotrain
