#pragma once

#include <array>

#include "zero/gradients.h"
#include "zero/weights.h"

namespace zerotrain {

struct AdamOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  bool decoupled_decay = true;  // AdamW; otherwise the decay is added to the gradient
  bool decay_biases_and_norms = true;
  bool bias_correction = true;
};

enum class StateKind : uint8_t { kWeights, kFirstMoment, kSecondMoment };
inline constexpr std::array kStateKinds = {StateKind::kWeights, StateKind::kFirstMoment,
                                           StateKind::kSecondMoment};

// A slice of one of the model's tensors, and the memory in which this rank keeps it.
struct Holding {
  Slice slice;
  Buffer data;
};

// Adam on this rank's part of every trainable group, with fp32 master weights.
class ShardedOptimizer {
 public:
  ShardedOptimizer(const Layout& layout, Ledger& ledger, const Kernels& kernels, Weights& weights,
                   const Gradients& gradients);

  // Adds this rank's term of the squared gradient norm to `total`, one fp64 element. Over all ranks
  // every element of the model counts once.
  void add_squared_norm(const Buffer& total) const;

  // Applies update number `count` (from 1) with the gradients times `gradient_scale`, and publishes
  // each group as soon as it is done.
  void update(const AdamOptions& options, int64_t count, double gradient_scale);

  // All that this rank keeps of one kind of state. For weights that is the most precise copy.
  std::vector<Holding> holdings(StateKind kind) const;
  // This rank's share when each element is to be written once over all ranks.
  std::vector<Holding> unique_holdings(StateKind kind) const;

  // Call after writing to the holdings of the weights.
  void publish_weights();

 private:
  const FlatBuffer& state(int group, StateKind kind) const {
    return states_[group][static_cast<size_t>(kind)];
  }

  const Layout& layout_;
  Stream& stream_;
  const Kernels& kernels_;
  Weights& weights_;
  const Gradients& gradients_;
  std::vector<std::array<FlatBuffer, 3>> states_;  // by group and StateKind
};

}  // namespace zerotrain
