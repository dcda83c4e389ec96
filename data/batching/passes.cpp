#include "data/batching/passes.h"

#include <numeric>
#include <ranges>
#include <set>

#include "models/token_batch.h"

namespace zerotrain {
namespace {

class Dealer {
 public:
  Dealer(std::span<const Load> loads, int64_t most_tokens)
      : loads_(loads), most_tokens_(most_tokens), by_cost_(loads.size()) {
    std::iota(by_cost_.begin(), by_cost_.end(), 0);
    std::ranges::stable_sort(by_cost_, std::greater(), [&](int64_t i) { return loads[i].cost; });
  }

  // Nothing if they do not fit.
  std::optional<std::vector<Share>> into(int64_t count) const {
    std::optional<std::vector<Share>> shares = evenly(count);
    return shares ? shares : in_turn(count);
  }

 private:
  bool has_room(int64_t held, int64_t load) const {
    return held == 0 || held + loads_[load].tokens <= most_tokens_;
  }

  // Each load, from the dearest, goes to the cheapest share that has room.
  std::optional<std::vector<Share>> evenly(int64_t count) const {
    std::vector<int64_t> held(count);
    std::set<std::pair<double, int64_t>> costs;
    for (int64_t share = 0; share < count; ++share) costs.emplace(0, share);
    std::vector<Share> shares(count);
    for (const int64_t load : by_cost_) {
      const auto found = std::ranges::find_if(
          costs, [&](const auto& entry) { return has_room(held[entry.second], load); });
      if (found == costs.end()) return std::nullopt;
      const auto [cost, share] = costs.extract(found).value();
      costs.emplace(cost + loads_[load].cost, share);
      held[share] += loads_[load].tokens;
      shares[share].push_back(load);
    }
    // The ranks of a round wait for each other, so they get shares that cost alike.
    std::vector<Share> ordered;
    for (const auto& [cost, share] : std::views::reverse(costs))
      std::ranges::sort(ordered.emplace_back(std::move(shares[share])));
    return ordered;
  }

  std::optional<std::vector<Share>> in_turn(int64_t count) const {
    std::vector<int64_t> held(count);
    std::vector<Share> shares(count);
    for (int64_t load = 0; load < std::ssize(loads_); ++load) {
      if (!has_room(held[load % count], load)) return std::nullopt;
      held[load % count] += loads_[load].tokens;
      shares[load % count].push_back(load);
    }
    return shares;
  }

  std::span<const Load> loads_;
  int64_t most_tokens_;
  std::vector<int64_t> by_cost_;
};

}  // namespace

std::vector<Pass> one_pass_each(std::span<const Batch> micro_batches) {
  std::vector<Pass> passes;
  for (const Batch& batch : micro_batches) passes.push_back({batch});
  return passes;
}

std::vector<Share> balance(std::span<const Load> loads, int64_t most_tokens, int64_t ranks) {
  const Dealer dealer(loads, most_tokens);
  int64_t tokens = 0;
  for (const Load& load : loads) tokens += std::min(load.tokens, most_tokens);
  int64_t least = std::max<int64_t>(ceil_div(ceil_div(tokens, most_tokens), ranks), 1);
  int64_t enough = std::max(ceil_div(std::ssize(loads), ranks), least);
  for (int64_t rounds = least; least < enough; rounds = std::midpoint(least, enough)) {
    if (dealer.into(rounds * ranks)) {
      enough = rounds;
    } else {
      least = rounds + 1;
    }
  }
  return dealer.into(enough * ranks).value();
}

Pass tiled(const Share& share, std::span<const Load> loads, int64_t tile_tokens,
           const std::function<Batch(const Share&)>& batch_of) {
  std::vector<Load> own;
  for (const int64_t load : share) own.push_back(loads[load]);
  Pass pass;
  for (Share& tile : balance(own, tile_tokens)) {
    for (int64_t& place : tile) place = share[place];
    pass.push_back(batch_of(tile));
  }
  return pass;
}

std::vector<Pass> merged(std::span<const Batch> micro_batches, PassBounds bounds) {
  std::vector<Load> loads;
  for (const Batch& batch : micro_batches) {
    const int64_t tokens = tokens_of_training_batch(batch);
    loads.push_back({tokens, static_cast<double>(tokens)});
  }
  std::vector<Pass> passes;
  for (const Share& share : balance(loads, bounds.tokens)) {
    passes.push_back(tiled(share, loads, bounds.tile_tokens, [&](const Share& tile) {
      std::vector<Batch> parts;
      for (const int64_t place : tile) parts.push_back(micro_batches[place]);
      return end_to_end(parts);
    }));
  }
  return passes;
}

}  // namespace zerotrain
