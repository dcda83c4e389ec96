#include "objectives/reference_scores.h"

#include <ATen/ops/cat.h>

#include <cmath>
#include <cstring>

namespace zerotrain {
namespace {

bool is_scored(const PairScores& scores) { return !std::isnan(scores[0]); }

struct ScoredPair {
  double number = -1;
  PairScores scores{};
};

// Gathers the scored pairs of all ranks, none of which has more than `most`.
std::vector<ScoredPair> gather(const at::Tensor& scores, std::span<const int64_t> numbers,
                               int64_t most, EngineCore& engine) {
  Communicator& world = engine.mesh().world();
  std::vector<ScoredPair> all(most * world.size());
  const auto values = scores.accessor<double, 2>();
  for (int64_t i = 0; i < std::ssize(numbers); ++i)
    all[most * world.rank() + i] = {static_cast<double>(numbers[i]), {values[i][0], values[i][1]}};
  const at::Tensor on_host = host_view(all.data(), 3 * std::ssize(all), DType::kFp64);
  const Buffer shared(sent_to(engine.device(), on_host.clone()));
  world.all_gather(shared, shared.slice(even_share(shared.size(), world.size(), world.rank())));
  shared.wait();
  on_host.copy_(shared.tensor());
  return all;
}

}  // namespace

ReferenceScores::ReferenceScores(const Dataset& dataset)
    : dataset_(dataset), scores_(dataset.size(), {NAN, 0}) {}

std::vector<DataPosition> ReferenceScores::steps_with_unscored_pairs(const Steps& steps) const {
  std::vector<bool> covered(scores_.size());
  std::transform(scores_.begin(), scores_.end(), covered.begin(), is_scored);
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

// The scores come from the same passes that training will run, so that both round alike.
bool ReferenceScores::compute(EngineCore& engine, const Steps& steps, bool shares_prefixes,
                              const StopCheck& stops) {
  for (DataPosition position : steps_with_unscored_pairs(steps)) {
    if (stops && stops()) return false;
    std::vector<int64_t> own;
    const StepData step = steps.batches.distribute(
        steps.batches.take(position), engine.mesh().position().samples.rank,
        [&](std::span<const int64_t> pairs, std::span<const Sequence> sequences) {
          own.insert(own.end(), pairs.begin(), pairs.end());
          return pair_batch(dataset_, pairs, sequences, shares_prefixes).as_batch();
        });
    Tensors scores;
    for (const Pass& pass : step.passes) {
      for (const Tensors& outputs : engine.infer(pass)) scores.push_back(outputs[0]);
    }
    const int64_t most = step.pairs;
    for (const ScoredPair& scored : gather(at::cat(scores).cpu(), own, most, engine)) {
      const auto pair = static_cast<int64_t>(scored.number);
      if (pair < 0 || is_scored(scores_[pair])) continue;
      if (!std::isfinite(scored.scores[0] + scored.scores[1]))
        throw DivergenceError(
            "the reference's log-probabilities are not finite. Check its weights, or try --dtype "
            "bf16 or fp32");
      scores_[pair] = scored.scores;
    }
  }
  return true;
}

std::string ReferenceScores::bytes() const {
  return {reinterpret_cast<const char*>(scores_.data()), std::span(scores_).size_bytes()};
}

void ReferenceScores::restore(std::string_view bytes) {
  if (bytes.size() != std::span(scores_).size_bytes()) return;
  for (size_t pair = 0; pair < scores_.size(); ++pair) {
    if (!is_scored(scores_[pair]))
      std::memcpy(&scores_[pair], &bytes[pair * sizeof(PairScores)], sizeof(PairScores));
  }
}

}  // namespace zerotrain
