// The half of a layer that works token by token.
#pragma once

#include "models/sublayer.h"

namespace zerotrain {

struct FeedForwardInput {
  Features normalized;
  at::Tensor residual;            // before the norm
  Onto onto;                      // only if it can add in place
  at::Tensor* routing = nullptr;  // as in Residual, if that is wanted
};

class FeedForward {
 public:
  virtual ~FeedForward() = default;

  virtual bool can_add_in_place() const { return false; }
  virtual at::Tensor operator()(const Tensors& weights, const FeedForwardInput& input,
                                const BlockContext& context) const = 0;

  virtual SublayerBytes bytes(const PlannedBatch& batch) const = 0;
};

std::unique_ptr<FeedForward> make_feed_forward(const MlpSpec& spec, const Blueprint& blueprint,
                                               ParameterList& parameters, int64_t layer);
std::unique_ptr<FeedForward> make_feed_forward(const ExpertsSpec& spec, const Blueprint& blueprint,
                                               ParameterList& parameters, int64_t layer);
std::unique_ptr<FeedForward> make_feed_forward(const SharedExpertSpec& spec,
                                               const Blueprint& blueprint,
                                               ParameterList& parameters, int64_t layer);

}  // namespace zerotrain
