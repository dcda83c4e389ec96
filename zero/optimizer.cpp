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

struct ShardedOptimizer::Step {
  AdamFactors factors;
  AdamFactors factors_for_biases_and_norms;
  KeyedRandom random;
};

ShardedOptimizer::ShardedOptimizer(const Layout& layout, Ledger& ledger, Courier& courier,
                                   const Kernels& kernels, Weights& weights,
                                   const Gradients& gradients, uint64_t seed)
    : layout_(layout),
      courier_(courier),
      site_(layout.options.offloads_optimizer() ? Memory::kHost : Memory::kDevice),
      stream_(ledger.device().computing_in(site_)),
      kernels_(kernels),
      weights_(weights),
      gradients_(gradients),
      random_(KeyedRandom(seed).with("rounding")) {
  for (int g = 0; g < std::ssize(layout.groups); ++g) {
    const GroupStorage& storage = layout.storage[g];
    const auto allocate = [&](const std::optional<Storage>& state) {
      return state ? FlatBuffer(ledger, layout.groups[g], *state) : FlatBuffer();
    };
    states_.push_back({storage.master ? allocate(storage.master) : weights.stored(g),
                       allocate(storage.moment), allocate(storage.moment)});
  }
}

void ShardedOptimizer::update_stripe(int group, size_t stripe, const Step& step) {
  const Buffer gradient = courier_.bring(gradients_.total(group).own(stripe), site_);
  Buffers stored;
  Buffers at_hand;
  for (const StateKind kind : kStateKinds)
    at_hand.push_back(courier_.bring(stored.emplace_back(state(group, kind).own(stripe)), site_));
  if (layout_.storage[group].master)
    at_hand.push_back(
        courier_.room_for(stored.emplace_back(weights_.stored(group).own(stripe)), site_));

  std::vector<AdamUpdate> updates;
  for (const auto& [in_part, slice, bias_or_norm] : layout_.groups[group].stripes[stripe].slices) {
    const auto elements = [first = in_part.begin](const Buffer& buffer) {
      Array array = array_of(buffer.tensor());
      array.data = static_cast<std::byte*>(array.data) + first * size_of(array.dtype);
      return array;
    };
    updates.push_back(
        {.count = in_part.size(),
         .gradient = elements(gradient),
         .master = elements(at_hand[0]),
         .first_moment = elements(at_hand[1]),
         .second_moment = elements(at_hand[2]),
         .weights = layout_.storage[group].master ? elements(at_hand[3]) : Array{},
         .factors = bias_or_norm ? step.factors_for_biases_and_norms : step.factors,
         .noise = {static_cast<uint32_t>(step.random.with(slice.tensor).bits(0)), slice.range.begin,
                   slice.box.offset, slice.box.run, slice.box.stride}});
  }
  const Access access{{gradient}, at_hand};
  stream_.submit({"update", Activity::kOptimizer, layout_.groups[group].blocks.front()}, access,
                 [kernel = kernels_.adam_update, updates = std::move(updates),
                  kept_alive = access] { std::ranges::for_each(updates, kernel); });
  // The weights first, since the next forward waits for them.
  for (size_t i = stored.size(); i-- > 0;) courier_.copy(stored[i], at_hand[i]);
}

void ShardedOptimizer::update(const AdamOptions& options, int64_t count, double gradient_scale) {
  const Step step{factors_for(options, count, gradient_scale, /*bias_or_norm=*/false),
                  factors_for(options, count, gradient_scale, /*bias_or_norm=*/true),
                  random_.with(count)};
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    if (!layout_.groups[g].trainable) continue;
    for (size_t s = 0; s < layout_.groups[g].stripes.size(); ++s) update_stripe(g, s, step);
    weights_.publish(g);
  }
}

std::vector<Holding> ShardedOptimizer::holdings_of(int group, StateKind kind) const {
  const ParameterGroup& layout = layout_.groups[group];
  if (layout.packing || (!layout.trainable && kind != StateKind::kWeights)) return {};
  std::vector<Holding> all;
  for (size_t s = 0; s < layout.stripes.size(); ++s) {
    for (const HeldSlice& held : layout.stripes[s].slices)
      all.push_back({held.slice, state(group, kind).own(s).slice(held.in_part)});
  }
  return all;
}

std::vector<Holding> ShardedOptimizer::holdings(StateKind kind) const {
  std::vector<Holding> all;
  for (int g = 0; g < std::ssize(layout_.groups); ++g)
    std::ranges::move(holdings_of(g, kind), std::back_inserter(all));
  return all;
}

std::vector<Holding> ShardedOptimizer::unique_holdings(StateKind kind) const {
  std::vector<Holding> unique;
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    const ParameterGroup& group = layout_.groups[g];
    if (!group.trainable || !group.replication.primary) continue;
    for (const auto& [slice, data] : holdings_of(g, kind)) {
      // What every data-parallel rank has, they divide among themselves.
      const Range part = group.is_cut()
                             ? Range{0, slice.size()}
                             : even_share(slice.size(), layout_.data_size, layout_.data_rank);
      if (!part.empty()) unique.push_back({slice.subslice(part), data.slice(part)});
    }
  }
  return unique;
}

void ShardedOptimizer::publish_weights() {
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    for (size_t s = 0; layout_.storage[g].master && s < layout_.groups[g].stripes.size(); ++s) {
      const Buffer& stored = weights_.stored(g).own(s);
      const Buffer rounded = courier_.room_for(stored, site_);
      stream_.copy(rounded, courier_.bring(state(g, StateKind::kWeights).own(s), site_));
      courier_.copy(stored, rounded);
    }
    weights_.publish(g);
  }
}

}  // namespace zerotrain
