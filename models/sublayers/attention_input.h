// The first part of attention. Families make their queries, keys and values in several ways
// (AttentionSpec::Inputs), and this gives them all one layout, ready for the head norms and RoPE.
#pragma once

#include "models/sublayers/sublayer.h"

namespace zerotrain {

class AttentionInput {
 public:
  // This rank's heads.
  struct Share {
    Range query;
    Range key_value;
    Replication query_replication;
    Replication key_value_replication;
    bool tensor_parallel = false;
  };
  struct Result {
    at::Tensor qkv;    // [tokens, query heads, then key heads, then value heads, head_size]
    at::Tensor gates;  // multiplies attention's result; undefined in most families
  };

  virtual ~AttentionInput() = default;

  // It may read shared keys and values from `shared`, or leave its own there for later layers.
  virtual Result operator()(const Tensors& weights, const ProjectionInput& x, Residual& shared,
                            const ForwardContext& context) const = 0;
  // It leaves out the result.
  virtual Cost cost(const PlannedBatch& batch) const = 0;
};

std::unique_ptr<AttentionInput> make_qkv_projection(const AttentionSpec& spec,
                                                    const SublayerSite& site,
                                                    const AttentionInput::Share& share);
std::unique_ptr<AttentionInput> make_latent_projection(const AttentionSpec& spec,
                                                       const SublayerSite& site,
                                                       const AttentionInput::Share& share);

}  // namespace zerotrain
