#pragma once

#include <algorithm>

#include "models/spec/sublayer_traits.h"

namespace zerotrain {

// Gemma 4's per-layer embeddings: each layer looks the token up in a small table of its own.
struct LayerEmbeddingSpec {
  SublayerTraits traits(int64_t /*hidden_size*/) const {
    return {.parameters = static_cast<double>(rows) * static_cast<double>(size),
            .reads_embeddings = true};
  }
  void grow_vocabulary(int64_t vocabulary) { rows = std::max(rows, vocabulary); }

  int64_t rows = 0;
  int64_t size = 0;  // of one layer's embedding
  Activation activation = Activation::kGeluTanh;
};

}  // namespace zerotrain
