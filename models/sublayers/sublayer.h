// A sublayer is one residual branch of a decoder layer, without the norms around it.
#pragma once

#include "models/language_blocks.h"
#include "models/sublayers/projections.h"

namespace zerotrain {

struct SublayerInput {
  ProjectionInput normalized;
  at::Tensor hidden;                  // the residual stream, before the input norm
  Residual& shared;                   // what travels between layers beside the hidden states
  std::span<const at::Tensor> cache;  // in generation, its `cached_tensors`
  // `sum` is set only for a sublayer that can add in place, and `unread` only for one that can skip
  // its result.
  Onto onto;
};

class Sublayer {
 public:
  virtual ~Sublayer() = default;

  // Returns what it adds to the residual stream, or the sum if `input.onto.sum` is set.
  virtual at::Tensor operator()(const Tensors& weights, const SublayerInput& input,
                                const ForwardContext& context) const = 0;

  virtual Cost cost(const PlannedBatch& batch) const = 0;
  virtual std::vector<CachedTensor> cached_tensors() const { return {}; }

  // Whether a token's result depends only on that token's hidden state, with no use of `shared` or
  // `cache`. Such a sublayer can run on a chunk of the tokens at a time.
  virtual bool is_token_wise() const { return false; }
  // Whether its last matmul can add straight into the residual stream.
  virtual bool can_add_in_place() const { return false; }
  // Whether it leaves out its last matmul and all-reduce if nobody reads its result's values.
  virtual bool can_skip_result() const { return false; }
  // Taking more tokens than this at once makes it no faster.
  virtual int64_t ample_tokens(bool /*gpu*/) const { return kAmpleTokens; }

  // Under recomputation, token-wise work takes a long tile in chunks of this many tokens. With no
  // more than 8 chunks, a 16-bit gradient loses little to the repeated rounding.
  int64_t chunk_tokens(int64_t tokens, bool gpu) const {
    return std::min(tokens, std::max(ample_tokens(gpu), ceil_div(tokens, 8)));
  }
};

// Where a sublayer is built. It adds its parameters to those of its layer.
struct SublayerSite {
  std::string prefix() const { return blueprint.architecture.names.of_layer(layer); }

  const Blueprint& blueprint;
  ParameterList& parameters;
  int64_t layer;
};

// There is one overload for each SublayerKind.
std::unique_ptr<Sublayer> make_sublayer(const AttentionSpec& spec, const SublayerSite& site);
std::unique_ptr<Sublayer> make_sublayer(const LinearAttentionSpec& spec, const SublayerSite& site);
std::unique_ptr<Sublayer> make_sublayer(const GatedConvolutionSpec& spec, const SublayerSite& site);
std::unique_ptr<Sublayer> make_sublayer(const MlpSpec& spec, const SublayerSite& site);
std::unique_ptr<Sublayer> make_sublayer(const MoeSpec& spec, const SublayerSite& site);
std::unique_ptr<Sublayer> make_sublayer(const SharedExpertSpec& spec, const SublayerSite& site);
std::unique_ptr<Sublayer> make_sublayer(const LayerEmbeddingSpec& spec, const SublayerSite& site);

}  // namespace zerotrain
