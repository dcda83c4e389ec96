#include "zero/optimizer.h"

#include <cmath>

#include "kernels/array.h"
#include "kernels/weight_rounding.h"
#include "zero/rounding.h"

namespace zerotrain {
namespace {

float single(double value) { return static_cast<float>(value); }

void set_adam_factors(UpdateFactors& f, const OptimizerOptions& adam, int64_t count) {
  const auto correction = [&](double beta) {
    return adam.bias_correction ? 1 - std::pow(beta, count) : 1;
  };
  std::tie(f.beta1, f.gain1) = std::pair(single(adam.beta1), single(1 - adam.beta1));
  std::tie(f.beta2, f.gain2) = std::pair(single(adam.beta2), single(1 - adam.beta2));
  f.step_size = single(adam.learning_rate / correction(adam.beta1));
  f.inverse_sqrt_correction2 = single(1 / std::sqrt(correction(adam.beta2)));
  f.epsilon = single(adam.epsilon);
}

// Lion's beta1 weights the update direction, and its beta2 updates the moment.
void set_lion_factors(UpdateFactors& f, const OptimizerOptions& lion) {
  std::tie(f.beta1, f.gain1) = std::pair(single(lion.beta2), single(1 - lion.beta2));
  std::tie(f.beta2, f.gain2) = std::pair(single(lion.beta1), single(1 - lion.beta1));
}

// SGD's update direction is the new moment. With Nesterov it is the gradient plus `momentum` times
// the new moment.
void set_sgd_factors(UpdateFactors& f, const OptimizerOptions& sgd, int64_t count) {
  const double gain = count == 1 || sgd.momentum == 0 ? 1 : 1 - sgd.dampening;
  std::tie(f.beta1, f.gain1) = std::pair(single(sgd.momentum), single(gain));
  f.beta2 = single(sgd.nesterov ? sgd.momentum * sgd.momentum : sgd.momentum);
  f.gain2 = single(sgd.nesterov ? 1 + sgd.momentum * gain : gain);
}

UpdateFactors factors_for(const OptimizerOptions& options, int64_t count, double gradient_scale,
                          bool decays) {
  const double decay = decays ? options.weight_decay : 0;
  UpdateFactors factors{
      .gradient_scale = single(gradient_scale),
      .coupled_decay = single(options.decoupled_decay ? 0 : decay),
      .keep = single(options.decoupled_decay ? 1 - options.learning_rate * decay : 1),
      .step_size = single(options.learning_rate),
      .kind = options.kind};
  if (options.kind == OptimizerKind::kAdam) set_adam_factors(factors, options, count);
  if (options.kind == OptimizerKind::kLion) set_lion_factors(factors, options);
  if (options.kind == OptimizerKind::kSgd) set_sgd_factors(factors, options, count);
  return factors;
}

bool decay_alike(const UpdateFactors& a, const UpdateFactors& b) {
  return a.keep == b.keep && a.coupled_decay == b.coupled_decay;
}

Array elements_from(const Buffer& buffer, int64_t first) {
  Array array = array_of(buffer.tensor());
  array.data = static_cast<std::byte*>(array.data) + first * size_of(array.dtype);
  return array;
}

// Whether `last` can be extended over the elements of `next`, which follow its own in memory.
bool can_join(const OptimizerUpdate& last, const OptimizerUpdate& next) {
  if (!decay_alike(last.factors, next.factors)) return false;
  // The stochastic rounding of 16-bit state depends on which tensor an element belongs to.
  if (next.master.dtype == DType::kBf16 || next.first_moment.dtype == DType::kBf16) return false;
  if (next.has_8bit_moments && last.count % kMomentBlock != 0) return false;
  if (next.weights.dtype == DType::kFp32) return true;
  return last.noise.stride == 0 && next.noise.stride == 0 &&
         (last.noise.first + last.count - next.noise.first) % kRoundingPeriod == 0;
}

// The updates of a bucket's slices, in as few launches as give the same result.
std::vector<OptimizerUpdate> updates_of(
    const Bucket& bucket, const std::function<OptimizerUpdate(const LocalSlice&)>& update_of) {
  std::vector<OptimizerUpdate> updates;
  int64_t end = -1;
  for (const LocalSlice& held : bucket.slices) {
    const OptimizerUpdate update = update_of(held);
    if (std::exchange(end, held.in_part.end) == held.in_part.begin &&
        can_join(updates.back(), update)) {
      updates.back().count += update.count;
    } else {
      updates.push_back(update);
    }
  }
  return updates;
}

}  // namespace

LocalShard LocalShard::part(Range elements) const {
  const Range words{moment_words(elements.begin), moment_words(elements.end)};
  return {slice.subslice(elements), data.slice(in_8_bits ? words : elements), in_8_bits};
}

int OptimizerOptions::moments() const {
  if (kind == OptimizerKind::kAdam) return 2;
  return kind == OptimizerKind::kLion || momentum > 0 ? 1 : 0;
}

std::string OptimizerOptions::name() const {
  if (kind == OptimizerKind::kSgd) return momentum > 0 ? "SGD with momentum" : "SGD";
  return kind == OptimizerKind::kAdam ? "Adam" : "Lion";
}

struct ShardedOptimizer::Step {
  std::array<UpdateFactors, 3> factors;  // by Decay
  KeyedRandom random;
};

ShardedOptimizer::ShardedOptimizer(const Layout& layout, MemoryTracker& memory_tracker,
                                   OffloadCopier& copier, const Kernels& kernels, Weights& weights,
                                   const Gradients& gradients, uint64_t seed)
    : layout_(layout),
      copier_(copier),
      site_(layout.options.offloads_optimizer() ? Memory::kHost : Memory::kDevice),
      stream_(memory_tracker.device().computing_in(site_)),
      kernels_(kernels),
      weights_(weights),
      gradients_(gradients),
      random_(KeyedRandom(seed).with("rounding")) {
  for (int g = 0; g < std::ssize(layout.groups); ++g) {
    const GroupStorage& storage = layout.storage[g];
    const ParameterGroup& group = layout.groups[g];
    std::vector<FlatBuffer>& state = states_.emplace_back(
        1, storage.master ? FlatBuffer(memory_tracker, group, *storage.master) : weights.stored(g));
    for (const Storage& moment : storage.moments) state.emplace_back(memory_tracker, group, moment);
  }
}

void ShardedOptimizer::submit(int group, const Access& access,
                              std::vector<OptimizerUpdate> updates) {
  stream_.submit({"update", Activity::kOptimizer, layout_.groups[group].blocks.front()}, access,
                 [kernel = kernels_.optimizer_update, updates = std::move(updates),
                  kept_alive = access] { std::ranges::for_each(updates, kernel); });
}

void ShardedOptimizer::update_bucket(int group, size_t bucket, const Step& step) {
  const Buffer gradient = copier_.bring(gradients_.total(group).own(bucket), site_);
  Buffers stored;
  Buffers at_hand;
  for (const FlatBuffer& state : states_[group])
    at_hand.push_back(copier_.bring(stored.emplace_back(state.own(bucket)), site_));
  const size_t moments = states_[group].size() - 1;
  if (layout_.storage[group].master)
    at_hand.push_back(
        copier_.staging_for(stored.emplace_back(weights_.stored(group).own(bucket)), site_));

  const auto update_of = [&](const LocalSlice& held) -> OptimizerUpdate {
    const auto elements = [&](const Buffer& all) { return elements_from(all, held.in_part.begin); };
    const bool in_8_bits = layout_.options.has_8bit_moments;
    const auto moment = [&](size_t number) {
      if (number > moments) return Array{};
      return elements_from(at_hand[number], (in_8_bits ? held.moment_words : held.in_part).begin);
    };
    const auto key = static_cast<uint32_t>(step.random.with(held.slice.tensor).bits(0));
    return {.count = held.in_part.size(),
            .gradient = elements(gradient),
            .master = elements(at_hand[0]),
            .first_moment = moment(1),
            .second_moment = moment(2),
            .weights = layout_.storage[group].master ? elements(at_hand.back()) : Array{},
            .factors = step.factors.at(static_cast<size_t>(held.decay)),
            .noise = rounding_noise_of(held.slice, key),
            .has_8bit_moments = in_8_bits};
  };
  submit(group, {{gradient}, at_hand},
         updates_of(layout_.groups[group].buckets[bucket], update_of));
  // The weights are copied back first, since the next forward waits for them.
  for (size_t i = stored.size(); i-- > 0;) copier_.copy(stored[i], at_hand[i]);
}

void ShardedOptimizer::update(const OptimizerOptions& options, int64_t count,
                              double gradient_scale) {
  ZEROTRAIN_ASSERT(options.moments() == layout_.options.moments);
  const auto factors = std::bind_front(factors_for, options, count, gradient_scale);
  const Step step{{factors(true), factors(options.decay_biases_and_norms), factors(false)},
                  random_.with(count)};
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    if (!layout_.groups[g].trainable) continue;
    for (size_t b = 0; b < layout_.groups[g].buckets.size(); ++b) update_bucket(g, b, step);
    weights_.publish(g);
  }
}

std::vector<LocalShard> ShardedOptimizer::shards_in(int group, const FlatBuffer& buffer,
                                                    std::optional<Moment> in_8_bits) const {
  const std::vector<Bucket>& buckets = layout_.groups[group].buckets;
  std::vector<LocalShard> all;
  for (size_t b = 0; b < buckets.size(); ++b) {
    for (const LocalSlice& held : buckets[b].slices) {
      const Range range = in_8_bits ? held.moment_words : held.in_part;
      all.push_back({held.slice, buffer.own(b).slice(range), in_8_bits});
    }
  }
  return all;
}

std::vector<LocalShard> ShardedOptimizer::shards_of(int group, StateKind kind) const {
  if (layout_.groups[group].packing || static_cast<size_t>(kind) >= states_[group].size())
    return {};
  if (kind == StateKind::kWeights || !layout_.options.has_8bit_moments)
    return shards_in(group, state(group, kind));
  return shards_in(group, state(group, kind),
                   kind == StateKind::kFirstMoment ? Moment::kFirst : Moment::kSecond);
}

std::vector<LocalShard> ShardedOptimizer::local_shards(StateKind kind) const {
  std::vector<LocalShard> all;
  for (int g = 0; g < std::ssize(layout_.groups); ++g)
    std::ranges::move(shards_of(g, kind), std::back_inserter(all));
  return all;
}

// Data-parallel ranks that hold the same elements divide them evenly.
std::vector<LocalShard> ShardedOptimizer::own_share(
    int group, const std::vector<LocalShard>& local_shards) const {
  if (!layout_.groups[group].replication.primary) return {};
  const MeshView replicas =
      layout_.sharding_of(group).ranks.all.across(layout_.groups[group].parts);
  std::vector<LocalShard> share;
  for (const LocalShard& shard : local_shards) {
    const int64_t size = shard.slice.size();
    const Range units = even_share(ceil_div(size, shard.unit()), replicas.size, replicas.rank);
    if (!units.empty())
      share.push_back(shard.part(units.scaled(shard.unit()).intersect({0, size})));
  }
  return share;
}

std::vector<LocalShard> ShardedOptimizer::unique_shards(StateKind kind) const {
  std::vector<LocalShard> unique;
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    if (layout_.groups[g].trainable)
      std::ranges::move(own_share(g, shards_of(g, kind)), std::back_inserter(unique));
  }
  return unique;
}

std::vector<LocalShard> ShardedOptimizer::unique_weights(int group) const {
  return own_share(group, shards_of(group, StateKind::kWeights));
}

std::vector<LocalShard> ShardedOptimizer::unique_gradients(int group) const {
  if (!layout_.groups[group].trainable) return {};
  return own_share(group, shards_in(group, gradients_.total(group)));
}

void ShardedOptimizer::round_bucket(int group, size_t bucket) {
  const Buffer& stored = weights_.stored(group).own(bucket);
  const Buffer rounded = copier_.staging_for(stored, site_);
  const Buffer master = copier_.bring(state(group, StateKind::kWeights).own(bucket), site_);
  const auto update_of = [&](const LocalSlice& held) {
    return rounding_of(held.in_part.size(), elements_from(master, held.in_part.begin),
                       elements_from(rounded, held.in_part.begin), rounding_noise_of(held.slice));
  };
  submit(group, {.writes = {master, rounded}},
         updates_of(layout_.groups[group].buckets[bucket], update_of));
  copier_.copy(stored, rounded);
}

void ShardedOptimizer::publish_weights() {
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    for (size_t b = 0; layout_.storage[g].master && b < layout_.groups[g].buckets.size(); ++b)
      round_bucket(g, b);
    weights_.publish(g);
  }
}

}  // namespace zerotrain
