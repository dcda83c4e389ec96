#pragma once

#include "models/spec/sublayer_traits.h"

namespace zerotrain {

// Causal softmax attention. The names are of modules inside the layer; an empty one means that the
// part is absent.
struct AttentionSpec {
  // What the input modules give, side by side.
  enum class Inputs : uint8_t {
    kQueriesKeysValues,
    kByHead,        // the query, key and value of one head, and then those of the next
    kGatedQueries,  // each query is followed by a gate for its head's result
    kKeysAsValues,  // queries and keys; the keys serve as the values too
    kQueries,       // the keys and values are shared with `kv_source_layer`
    kLatent,        // queries, and each head's key and value; see `Latent`
  };
  // A query is multiplied by 1 + rate * log(1 + floor(position / period)).
  struct QueryGrowth {
    double rate = 0;
    int64_t period = 1;
  };

  // Multi-head latent attention (MLA). The input modules read latents, which other modules project
  // from the hidden states. RoPE rotates only the end of a head, and all keys share that part.
  struct Latent {
    std::string query_module;  // empty if the queries come straight from the hidden states
    std::string query_norm;
    std::string kv_module;
    std::string kv_norm;
    double norm_epsilon = 0;
    int64_t query_rank = 0;
    int64_t kv_rank = 0;
    int64_t plain_size = 0;  // the part of a query or key that is not rotated
    int64_t rotated_size = 0;
    int64_t value_size = 0;  // `head_size` holds a key or a value, whichever is larger
  };

  int64_t value_size() const { return inputs == Inputs::kLatent ? latent.value_size : head_size; }
  bool slides() const { return scores.window != AttentionScores().window; }

  SublayerTraits traits(int64_t hidden_size) const {
    const int64_t channels =
        inputs == Inputs::kLatent ? heads * head_size : 2 * (heads + kv_heads) * head_size;
    return {.parameters = static_cast<double>(channels) * static_cast<double>(hidden_size),
            .passed_on = is_kv_source ? 2 * kv_heads * head_size : 0,
            .fused_module = input_modules.size() == 1 ? input_modules[0] : std::string_view(),
            .attention = AttentionNeeds{heads, kv_heads, head_size, scores, !sinks.empty()}};
  }

  std::vector<std::string> input_modules;  // one for each projection, or one for all of them
  std::string output_module;
  std::string query_norm;  // normalises each head
  std::string key_norm;
  std::string sinks;  // a tensor with each head's attention sink

  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  Inputs inputs = Inputs::kQueriesKeysValues;
  Latent latent;
  bool norms_span_heads = false;  // the query norm and the key norm each take all heads as one
  bool input_bias = false;
  bool output_bias = false;
  bool normalizes_values = false;  // by an RMS norm that has no weight
  AttentionScores scores;

  std::optional<size_t> rope = 0;   // an index into Architecture::rope
  bool rotates_neighbours = false;  // otherwise RoPE pairs element i with element i + pairs
  QueryGrowth query_growth;

  bool is_kv_source = false;  // later layers with the same RoPE share its keys and values
  int64_t kv_source_layer = 0;
};

}  // namespace zerotrain
