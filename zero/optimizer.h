#pragma once

#include <array>

#include "core/random.h"
#include "zero/gradients.h"
#include "zero/weights.h"

namespace zerotrain {

struct OptimizerOptions {
  OptimizerKind kind = OptimizerKind::kAdam;
  double learning_rate = 5e-5;
  double weight_decay = 0;
  bool decoupled_decay = true;  // as in AdamW; otherwise the decay is added to the gradient
  bool decay_biases_and_norms = true;

  // Adam's, and Lion's but for the last two.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  bool bias_correction = true;

  // SGD's, as in PyTorch.
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;

  int moments() const;
  // Optimizers of the same name can go on from each other's state.
  std::string name() const;
};

enum class StateKind : uint8_t { kWeights, kFirstMoment, kSecondMoment };
inline constexpr std::array kStateKinds = {StateKind::kWeights, StateKind::kFirstMoment,
                                           StateKind::kSecondMoment};

// A slice of one of the model's tensors, and the memory in which this rank keeps it.
struct LocalShard {
  Slice slice;
  Buffer data;
};

// The optimizer on this rank's part of every trainable group: on the device if its state is there,
// and otherwise on the host.
class ShardedOptimizer {
 public:
  // `seed` is for the rounding of 16-bit state.
  ShardedOptimizer(const Layout& layout, MemoryTracker& memory_tracker, OffloadCopier& copier,
                   const Kernels& kernels, Weights& weights, const Gradients& gradients,
                   uint64_t seed = 0);

  // Submits update number `count` (from 1) with the gradients times `gradient_scale`, a stripe at a
  // time in the order of the blocks. The next forward waits for each block only when it gets there.
  void update(const OptimizerOptions& options, int64_t count, double gradient_scale);

  // All that this rank keeps of one kind of state, but for 4-bit weights. For weights that is the
  // most precise copy.
  std::vector<LocalShard> local_shards(StateKind kind) const;
  // This rank's share of what trains, when each element is to be written once over all ranks.
  std::vector<LocalShard> unique_shards(StateKind kind) const;
  // The same of one group's weights, trained or not, and of its summed gradient.
  std::vector<LocalShard> unique_weights(int group) const;
  std::vector<LocalShard> unique_gradients(int group) const;

  // Call after writing to the holdings of the weights.
  void publish_weights();

 private:
  struct Step;

  const FlatBuffer& state(int group, StateKind kind) const {
    return states_[group][static_cast<size_t>(kind)];
  }
  std::vector<LocalShard> shards_of(int group, StateKind kind) const;
  std::vector<LocalShard> shards_in(int group, const FlatBuffer& buffer) const;
  std::vector<LocalShard> own_share(int group, const std::vector<LocalShard>& local_shards) const;
  void update_bucket(int group, size_t bucket, const Step& step);
  void round_bucket(int group, size_t bucket);
  void submit(int group, const Access& access, std::vector<OptimizerUpdate> updates);

  const Layout& layout_;
  OffloadCopier& copier_;
  Memory site_;  // where it computes
  Stream& stream_;
  const Kernels& kernels_;
  Weights& weights_;
  const Gradients& gradients_;
  KeyedRandom random_;
  std::vector<std::vector<FlatBuffer>> states_;  // by group and StateKind
};

}  // namespace zerotrain
