// The half of a layer in which tokens see those before them.
#pragma once

#include "models/language_blocks.h"
#include "models/sublayer.h"

namespace zerotrain {

class Mixer {
 public:
  virtual ~Mixer() = default;

  // `cache`, if given, starts empty and keeps what the next tokens of the sequence will need.
  virtual at::Tensor operator()(const Tensors& weights, Features x, Residual& residual,
                                Tensors* cache, const BlockContext& context) const = 0;

  virtual SublayerBytes bytes(const PlannedBatch& batch) const = 0;
};

std::unique_ptr<Mixer> make_mixer(const AttentionSpec& spec, const Blueprint& blueprint,
                                  ParameterList& parameters, const std::string& prefix);
std::unique_ptr<Mixer> make_mixer(const DeltaNetSpec& spec, const Blueprint& blueprint,
                                  ParameterList& parameters, const std::string& prefix);

}  // namespace zerotrain
