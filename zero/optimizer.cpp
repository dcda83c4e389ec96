#include "zero/optimizer.h"

#include <cmath>

#include "kernels/array.h"

namespace zerotrain {
namespace {

AdamFactors factors_for(const AdamOptions& adam, int64_t count, double gradient_scale,
                        bool bias_or_norm) {
  const double decay = bias_or_norm && !adam.decay_biases_and_norms ? 0 : adam.weight_decay;
  const auto correction = [&](double beta) {
    return adam.bias_correction ? 1 - std::pow(beta, count) : 1;
  };
  const auto single = [](double value) { return static_cast<float>(value); };
  return {.gradient_scale = single(gradient_scale),
          .coupled_decay = single(adam.decoupled_decay ? 0 : decay),
          .keep = single(adam.decoupled_decay ? 1 - adam.learning_rate * decay : 1),
          .beta1 = single(adam.beta1),
          .one_minus_beta1 = single(1 - adam.beta1),
          .beta2 = single(adam.beta2),
          .one_minus_beta2 = single(1 - adam.beta2),
          .step_size = single(adam.learning_rate / correction(adam.beta1)),
          .inverse_sqrt_correction2 = single(1 / std::sqrt(correction(adam.beta2))),
          .epsilon = single(adam.epsilon)};
}

}  // namespace

ShardedOptimizer::ShardedOptimizer(const Layout& layout, Ledger& ledger, const Kernels& kernels,
                                   Weights& weights, const Gradients& gradients)
    : layout_(layout),
      stream_(ledger.device().compute()),
      kernels_(kernels),
      weights_(weights),
      gradients_(gradients) {
  for (int g = 0; g < std::ssize(layout.groups); ++g) {
    const ParameterGroup& group = layout.groups[g];
    const auto shard = [&] {
      return FlatBuffer(ledger, Category::kOptimizer, group, /*cut=*/true, DType::kFp32);
    };
    if (!group.trainable) {
      states_.push_back({weights.stored(g)});
    } else {
      // fp32 weights are their own master copy.
      states_.push_back(
          {layout.options.dtype == DType::kFp32 ? weights.stored(g) : shard(), shard(), shard()});
    }
  }
}

void ShardedOptimizer::add_squared_norm(const Buffer& total) const {
  if (!layout_.cuts_optimizer && layout_.data_rank != 0) return;
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    const ParameterGroup& group = layout_.groups[g];
    if (!group.trainable || !group.replication.primary) continue;
    const FlatBuffer& gradient = gradients_.stored(g);
    stream_.submit({.reads = {gradient.buffer()}, .writes = {total}}, [&] {
      for (const Segment& segment : group.segments) {
        kernels_.sum_squares({segment.own.size, array_of(gradient.own(segment.own).tensor()),
                              total.tensor().data_ptr<double>()});
      }
    });
  }
}

void ShardedOptimizer::update(const AdamOptions& options, int64_t count, double gradient_scale) {
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    if (!layout_.groups[g].trainable) continue;
    const FlatBuffer& gradient = gradients_.stored(g);
    const FlatBuffer& weights = weights_.stored(g);
    Access access{.reads = {gradient.buffer()}, .writes = {weights.buffer()}};
    for (const FlatBuffer& state : states_[g]) access.writes.push_back(state.buffer());
    stream_.submit(access, [&] {
      for (const Segment& segment : layout_.groups[g].segments) {
        const auto own = [&](const FlatBuffer& buffer) {
          return array_of(buffer.own(segment.own).tensor());
        };
        kernels_.adam_update(
            {.count = segment.own.size,
             .gradient = own(gradient),
             .master = own(state(g, StateKind::kWeights)),
             .first_moment = own(state(g, StateKind::kFirstMoment)),
             .second_moment = own(state(g, StateKind::kSecondMoment)),
             .weights = layout_.options.dtype == DType::kFp32 ? Array{} : own(weights),
             .factors = factors_for(options, count, gradient_scale, segment.bias_or_norm)});
      }
    });
    weights_.publish(g);
  }
}

std::vector<Holding> ShardedOptimizer::holdings(StateKind kind) const {
  std::vector<Holding> all;
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    if (!state(g, kind).buffer().defined()) continue;
    for (const auto& [own, slice] : layout_.groups[g].slices)
      all.push_back({slice, state(g, kind).own(own)});
  }
  return all;
}

std::vector<Holding> ShardedOptimizer::unique_holdings(StateKind kind) const {
  std::vector<Holding> unique;
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    const ParameterGroup& group = layout_.groups[g];
    if (!state(g, kind).buffer().defined() || !group.replication.primary) continue;
    for (const auto& [own, slice] : group.slices) {
      // What every data-parallel rank has, they divide among themselves.
      const Range part = group.is_cut()
                             ? Range{0, own.size}
                             : even_share(own.size, layout_.data_size, layout_.data_rank);
      if (!part.empty())
        unique.push_back({slice.subslice(part), state(g, kind).own(own).slice(part)});
    }
  }
  return unique;
}

void ShardedOptimizer::publish_weights() {
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    for (const Stripe& stripe : layout_.groups[g].stripes) {
      stream_.copy(weights_.stored(g).own(stripe.own),
                   state(g, StateKind::kWeights).own(stripe.own));
    }
    weights_.publish(g);
  }
}

}  // namespace zerotrain
