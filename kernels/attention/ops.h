// The fused operations between the matmuls of blockwise attention.
#pragma once

#include "kernels/ops.h"

namespace zerotrain {

// Turns the dot products of some queries with some keys into attention weights: it scales,
// soft-caps, masks, takes the softmax and applies dropout. The queries and the keys are both
// neighbouring tokens, which may belong to several sequences. A matrix is [kv_heads, queries,
// heads / kv_heads, keys].
struct AttentionWeights {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t own_key = 0;  // the column of the first query's own key
  // Each query's position in its sequence. If null, the keys are one sequence from its start.
  const int32_t* positions = nullptr;
  AttentionScores scores;
  DropoutMask dropout;            // with a row key for each query
  Array dots;                     // in fp32
  Array weights;                  // receives the result
  float* log_sum_exps = nullptr;  // [queries, heads]; forward writes them, and backward reads them
};

// Writes the weights again, and the gradient of the scaled dot products.
struct AttentionWeightsBackward {
  AttentionWeights forward;
  int64_t head_size = 0;
  Array out;  // attention's output, [queries, heads, head_size]
  Array d_out;
  Array d_weights;  // in fp32
  Array d_scores;
};

}  // namespace zerotrain
