#pragma once

#include <array>

#include "core/random.h"
#include "kernels/moment_codes.h"
#include "zero/gradients.h"
#include "zero/weights.h"

namespace zerotrain {

struct OptimizerOptions {
  OptimizerKind kind = OptimizerKind::kAdam;
  double learning_rate = 5e-5;
  double weight_decay = 0;
  bool decoupled_decay = true;  // as in AdamW; otherwise the decay is added to the gradient
  bool decay_biases_and_norms = true;

  // Adam uses all four of these settings, and Lion only the betas.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  bool bias_correction = true;

  // SGD's settings, as in PyTorch.
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;

  int moments() const;
  // Optimizers of the same name can resume from each other's state.
  std::string name() const;
};

enum class StateKind : uint8_t { kWeights, kFirstMoment, kSecondMoment };
inline constexpr std::array kStateKinds = {StateKind::kWeights, StateKind::kFirstMoment,
                                           StateKind::kSecondMoment};

// A slice of one of the model's tensors, and the memory in which this rank keeps it.
struct LocalShard {
  // It can be divided only at multiples of this many elements.
  int64_t unit() const { return in_8_bits ? kMomentBlock : 1; }
  LocalShard part(Range elements) const;

  Slice slice;
  Buffer data;
  // If this is set, the data are blocks of 8-bit codes, which are read and written as fp32 values.
  std::optional<Moment> in_8_bits;
};

// Updates this rank's part of every trainable group. It runs on the device if the optimizer state
// is there, and otherwise on the host.
class ShardedOptimizer {
 public:
  // `seed` is for the stochastic rounding of 16-bit state.
  ShardedOptimizer(const Layout& layout, MemoryTracker& memory_tracker, OffloadCopier& copier,
                   const Kernels& kernels, Weights& weights, const Gradients& gradients,
                   uint64_t seed = 0);

  // Submits update number `count` (from 1) with the gradients times `gradient_scale`, one bucket at
  // a time in the order of the blocks. The next forward waits for each block's update only when it
  // reaches that block.
  void update(const OptimizerOptions& options, int64_t count, double gradient_scale);

  // Everything that this rank keeps of one kind of state, except 4-bit weights. For weights, it
  // returns the most precise copy.
  std::vector<LocalShard> local_shards(StateKind kind) const;
  // This rank's part of the trainable state, such that each element is on exactly one rank.
  std::vector<LocalShard> unique_shards(StateKind kind) const;
  // This rank's part of one group's weights (frozen or not) or summed gradient, such that each
  // element is on exactly one rank.
  std::vector<LocalShard> unique_weights(int group) const;
  std::vector<LocalShard> unique_gradients(int group) const;

  // Call after writing to the local shards of the weights.
  void publish_weights();

 private:
  struct Step;

  const FlatBuffer& state(int group, StateKind kind) const {
    return states_[group][static_cast<size_t>(kind)];
  }
  std::vector<LocalShard> shards_of(int group, StateKind kind) const;
  std::vector<LocalShard> shards_in(int group, const FlatBuffer& buffer,
                                    std::optional<Moment> in_8_bits = {}) const;
  std::vector<LocalShard> own_share(int group, const std::vector<LocalShard>& local_shards) const;
  void update_bucket(int group, size_t bucket, const Step& step);
  void round_bucket(int group, size_t bucket);
  void submit(int group, const Access& access, std::vector<OptimizerUpdate> updates);

  const Layout& layout_;
  OffloadCopier& copier_;
  Memory site_;  // where the update runs
  Stream& stream_;
  const Kernels& kernels_;
  Weights& weights_;
  const Gradients& gradients_;
  KeyedRandom random_;
  std::vector<std::vector<FlatBuffer>> states_;  // by group and StateKind
};

}  // namespace zerotrain
