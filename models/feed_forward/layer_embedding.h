// Gemma 4's embeddings for each layer. Their table and their projection are the model's, but a
// layer holds only its own part of both, so no block needs a slot for the whole table.
#pragma once

#include "models/sublayer.h"

namespace zerotrain {

class LayerEmbedding {
 public:
  LayerEmbedding(const LayerEmbeddingSpec& spec, const Blueprint& blueprint,
                 ParameterList& parameters, int64_t layer);

  // What it adds to `hidden`. `embedded` is what the first layer was given.
  at::Tensor operator()(const Tensors& weights, const at::Tensor& hidden,
                        const at::Tensor& embedded, const BlockContext& context) const;

  int64_t kept_features() const { return 2 * outer_width_ + 4 * spec_.width; }

  static std::string table_of(const ModuleNames& names) {
    return names.base + "embed_tokens_per_layer.weight";
  }

 private:
  LayerEmbeddingSpec spec_;
  int64_t outer_width_;
  int64_t padding_id_;
  ParameterList::Handle table_;
  ParameterList::Handle projection_;
  Norm norm_;
  Linear gate_;
  Linear output_;
  Norm output_norm_;
};

}  // namespace zerotrain
