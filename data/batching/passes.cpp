#include "data/batching/passes.h"

#include <numeric>
#include <ranges>
#include <set>

#include "models/token_batch.h"

namespace zerotrain {
namespace {

class Balancer {
 public:
  Balancer(std::span<const SampleCost> samples, int64_t most_tokens)
      : samples_(samples), most_tokens_(most_tokens), by_cost_(samples.size()) {
    std::iota(by_cost_.begin(), by_cost_.end(), 0);
    std::ranges::stable_sort(by_cost_, std::greater(), [&](int64_t i) { return samples[i].cost; });
  }

  // Divides the samples into `count` batches. Returns nothing if they do not fit.
  std::optional<std::vector<SampleIndices>> into(int64_t count) const {
    std::optional<std::vector<SampleIndices>> rank_batches = evenly(count);
    return rank_batches ? rank_batches : round_robin(count);
  }

 private:
  bool fits(int64_t held, int64_t sample) const {
    return held == 0 || held + samples_[sample].tokens <= most_tokens_;
  }

  // Each sample, from the costliest down, goes to the cheapest batch in which it fits.
  std::optional<std::vector<SampleIndices>> evenly(int64_t count) const {
    std::vector<int64_t> held(count);
    std::set<std::pair<double, int64_t>> costs;
    for (int64_t rank_batch = 0; rank_batch < count; ++rank_batch) costs.emplace(0, rank_batch);
    std::vector<SampleIndices> rank_batches(count);
    for (const int64_t sample : by_cost_) {
      const auto found = std::ranges::find_if(
          costs, [&](const auto& entry) { return fits(held[entry.second], sample); });
      if (found == costs.end()) return std::nullopt;
      const auto [cost, rank_batch] = costs.extract(found).value();
      costs.emplace(cost + samples_[sample].cost, rank_batch);
      held[rank_batch] += samples_[sample].tokens;
      rank_batches[rank_batch].push_back(sample);
    }
    // The ranks of a round wait for each other, so they get batches of similar cost.
    std::vector<SampleIndices> ordered;
    for (const auto& [cost, rank_batch] : std::views::reverse(costs))
      std::ranges::sort(ordered.emplace_back(std::move(rank_batches[rank_batch])));
    return ordered;
  }

  std::optional<std::vector<SampleIndices>> round_robin(int64_t count) const {
    std::vector<int64_t> held(count);
    std::vector<SampleIndices> rank_batches(count);
    for (int64_t sample = 0; sample < std::ssize(samples_); ++sample) {
      if (!fits(held[sample % count], sample)) return std::nullopt;
      held[sample % count] += samples_[sample].tokens;
      rank_batches[sample % count].push_back(sample);
    }
    return rank_batches;
  }

  std::span<const SampleCost> samples_;
  int64_t most_tokens_;
  std::vector<int64_t> by_cost_;
};

}  // namespace

std::vector<Pass> one_pass_each(std::span<const Batch> micro_batches) {
  std::vector<Pass> passes;
  for (const Batch& batch : micro_batches) passes.push_back({batch});
  return passes;
}

std::vector<SampleIndices> balance(std::span<const SampleCost> samples, int64_t most_tokens,
                                   int64_t ranks) {
  const Balancer balancer(samples, most_tokens);
  int64_t tokens = 0;
  for (const SampleCost& sample : samples) tokens += std::min(sample.tokens, most_tokens);
  int64_t least = std::max<int64_t>(ceil_div(ceil_div(tokens, most_tokens), ranks), 1);
  int64_t enough = std::max(ceil_div(std::ssize(samples), ranks), least);
  for (int64_t rounds = least; least < enough; rounds = std::midpoint(least, enough)) {
    if (balancer.into(rounds * ranks)) {
      enough = rounds;
    } else {
      least = rounds + 1;
    }
  }
  return balancer.into(enough * ranks).value();
}

std::vector<SampleIndices> tiles_of(const SampleIndices& rank_batch,
                                    std::span<const SampleCost> samples, PassBounds bounds) {
  if (!bounds.tiles()) return {rank_batch};
  std::vector<SampleCost> own;
  for (const int64_t sample : rank_batch) own.push_back(samples[sample]);
  std::vector<SampleIndices> tiles = balance(own, bounds.tile_tokens);
  for (SampleIndices& tile : tiles) {
    for (int64_t& place : tile) place = rank_batch[place];
  }
  return tiles;
}

std::vector<Pass> merged(std::span<const Batch> micro_batches, PassBounds bounds) {
  std::vector<SampleCost> samples;
  for (const Batch& batch : micro_batches) {
    const int64_t tokens = tokens_of_training_batch(batch);
    samples.push_back({tokens, static_cast<double>(tokens)});
  }
  std::vector<Pass> passes;
  for (const SampleIndices& rank_batch : balance(samples, bounds.tokens)) {
    Pass& pass = passes.emplace_back();
    for (const SampleIndices& tile : tiles_of(rank_batch, samples, bounds)) {
      std::vector<Batch> parts;
      for (const int64_t place : tile) parts.push_back(micro_batches[place]);
      pass.push_back(end_to_end(parts));
    }
  }
  return passes;
}

}  // namespace zerotrain
