#include "models/parallel/expert_exchange.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include <numeric>

#include "core/error.h"
#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/experts/ops.h"
#include "models/parallel/collectives.h"

namespace zerotrain {
namespace {

// A round is made of whole segments of each rank's tokens. With this many for each rank, one
// segment stays within the limit even if all of its tokens choose the same experts.
constexpr int64_t kSegmentsForEachRank = 8;

int64_t sum_of(const RowCounts& counts) { return std::reduce(counts.begin(), counts.end()); }

struct Route {
  Route reversed() const { return {from, to}; }

  RowCounts to;
  RowCounts from;
};

// `weights` make backward run on every rank, even on one whose `rows` needed none of them.
at::Tensor sent_along(const Route& route, const at::Tensor& rows, Communicator& group,
                      Tensors weights = {}, bool unread = false) {
  weights.insert(weights.begin(), rows);
  return record(weights, [&]() -> Recorded {
    return {{unread ? rows.new_empty({sum_of(route.from), rows.size(1)})
                    : exchange_rows(rows, route.to, route.from, group)},
            [route, &group](const Tensors& gradients) -> Tensors {
              return {exchange_rows(gradients[0], route.from, route.to, group)};
            }};
  })[0];
}

}  // namespace

struct ExpertExchange::Round {
  Range tokens;  // of this rank
  Route route;
  std::vector<int64_t> loads;  // how many routed tokens each rank gets
};

ExpertExchange::ExpertExchange(int64_t experts, int64_t top_k, const MeshPosition& position)
    : experts_(experts), top_k_(top_k), ranks_(position.experts) {
  if (experts >= ranks_.size) return;
  throw InputError(
      "expert_parallel.autoep_size is {}, but a layer has only {}. The sizes that work are {}",
      ranks_.size, counted(experts, "expert"), join(group_sizes(position.data.size, experts)));
}

int64_t ExpertExchange::even_load(int64_t tokens) const {
  return ceil_div(ranks() * tokens * top_k_ * most_experts(), experts_);
}

// Trained routers seldom give a rank more than one and a half times its share.
int64_t ExpertExchange::load_limit(int64_t tokens) const { return even_load(tokens) * 3 / 2; }

double ExpertExchange::ranks_of_a_token() const {
  const auto all = static_cast<double>(experts_);
  double misses = 1;  // the chance that none of a token's experts is on a given rank
  for (int k = 0; k < top_k_; ++k) misses *= std::max(0.0, 1 - all / ranks_.size / (all - k));
  return ranks_.size * (1 - misses);
}

// `counts` is [sending rank, segment, receiving rank, 2] on the host, and is the same on all ranks.
std::vector<ExpertExchange::Round> ExpertExchange::rounds_of(const at::Tensor& counts,
                                                             int64_t tokens,
                                                             const Experts& experts) const {
  const at::Tensor routed = counts.select(3, 1);
  const int64_t most_tokens = routed.sum({1, 2}).max().item<int64_t>() / top_k_;
  const int64_t limit = load_limit(experts.round_tokens(most_tokens));
  const at::Tensor loads = routed.sum(0);
  const auto load = loads.accessor<int64_t, 2>();
  const auto count = counts.accessor<int64_t, 4>();
  std::vector<Round> rounds;
  for (int64_t segment = 0; segment < counts.size(1); ++segment) {
    bool fits = !rounds.empty();
    for (int rank = 0; fits && rank < ranks_.size; ++rank)
      fits = load[segment][rank] == 0 || rounds.back().loads[rank] + load[segment][rank] <= limit;
    const Range own = even_share(tokens, counts.size(1), segment);
    if (const RowCounts none(ranks_.size); !fits) rounds.push_back({own, {none, none}, none});
    Round& round = rounds.back();
    round.tokens.end = own.end;
    for (int rank = 0; rank < ranks_.size; ++rank) {
      round.route.to[rank] += count[ranks_.rank][segment][rank][0];
      round.route.from[rank] += count[rank][segment][ranks_.rank][0];
      round.loads[rank] += load[segment][rank];
    }
  }
  return rounds;
}

// The inputs are the round's tokens, their routing weights beside their experts' ids, and their
// destinations.
at::Tensor ExpertExchange::run_round(const Round& round, const Tensors& inputs,
                                     const Experts& experts, const Kernels& kernels,
                                     Communicator& group) const {
  const RoutedTokens by_rank =
      sorted_by_expert(kernels, inputs[2], {}, {0, ranks()}, sum_of(round.route.to));
  const auto received = [&](const at::Tensor& of_tokens) {
    return sent_along(round.route, spread(kernels, {of_tokens}, by_rank).values, group);
  };
  const Tensors choices = received(inputs[1]).split(top_k_, 1);
  const at::Tensor rows = received(inputs[0]);
  const int64_t load = round.loads[ranks_.rank];
  // A rank that got nothing must still link the exchanges in its autograd graph.
  const at::Tensor results =
      load == 0 ? rows + choices[0].narrow(1, 0, 1).to(rows.scalar_type())
                : experts.run({rows},
                              sorted_by_expert(kernels, choices[1].to(at::kLong).contiguous(),
                                               choices[0], own_experts(), load),
                              experts.unread);
  return combine(
      kernels, sent_along(round.route.reversed(), results, group, experts.weights, experts.unread),
      by_rank, {.unread = experts.unread});
}

at::Tensor ExpertExchange::operator()(const at::Tensor& x, const RoutedTokens& routed,
                                      const Experts& experts, const ForwardContext& context) const {
  const Kernels& kernels = context.kernels;
  Communicator& group = context.mesh.experts();
  const int64_t tokens = x.size(0);
  const int64_t segments = kSegmentsForEachRank * ranks();
  const at::Tensor destinations = routed.ids.new_empty({tokens, ranks()});
  const at::Tensor counts = x.new_empty({segments, ranks(), 2}, at::kFloat);
  kernels.find_ranks({tokens, top_k_, experts_, ranks(), segments, routed.ids.data_ptr<int64_t>(),
                      destinations.data_ptr<int64_t>(), array_of(counts)});
  const Tensors inputs = {x, at::cat({routed.weights, routed.ids.to(at::kFloat)}, 1), destinations};
  const std::vector<Round> rounds =
      rounds_of(stack_ranks(counts, group).cpu().to(at::kLong), tokens, experts);
  if (rounds.size() == 1) return run_round(rounds[0], inputs, experts, kernels, group);

  RowWise work{.weights = experts.weights, .values_unread = experts.unread};
  for (const Round& round : rounds) work.chunks.push_back(round.tokens);
  work.function = [this, rounds, experts, &kernels, &group](const Tensors& own, size_t round) {
    Experts of_round = experts;
    of_round.unread = c10::GradMode::is_enabled();
    return run_round(rounds[round], own, of_round, kernels, group);
  };
  return recomputed_in_chunks(inputs, work);
}

}  // namespace zerotrain
