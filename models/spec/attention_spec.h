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
  };
  // A query is multiplied by 1 + rate * log(1 + floor(position / period)).
  struct QueryGrowth {
    double rate = 0;
    int64_t period = 1;
  };

  bool slides() const { return scores.window != AttentionScores().window; }

  SublayerTraits traits(int64_t hidden_size) const {
    return {.parameters = 2.0 * static_cast<double>((heads + kv_heads) * head_size) *
                          static_cast<double>(hidden_size),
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
