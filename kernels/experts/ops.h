// The fused operations of a mixture of experts. A choice is one token's use of one expert.
#pragma once

#include "kernels/ops.h"

namespace zerotrain {

// Each token chooses the experts with the highest logits, the earlier of equals first. Their
// weights are a softmax over those alone, or else over all.
struct Routing {
  int64_t tokens = 0;
  int64_t experts = 0;
  int64_t chosen = 0;
  bool renormalizes = false;
  Array logits;
  int64_t* ids = nullptr;    // [tokens, chosen]
  float* weights = nullptr;  // likewise
};

struct RoutingBackward {
  Routing forward;
  const float* d_weights = nullptr;
  Array d_logits;
};

// Gives each choice a row: expert after expert, and otherwise in their order.
struct SortRoutedTokens {
  int64_t choices = 0;
  int64_t experts = 0;
  const int64_t* ids = nullptr;
  int64_t* places = nullptr;      // each choice's row
  int64_t* sorted_ids = nullptr;  // each row's expert
  int32_t* ends = nullptr;        // of each expert's rows
  Array counts;                   // of those, in fp32
};

// Between a row for each token and one for each choice.
struct RoutedRows {
  int64_t tokens = 0;
  int64_t chosen = 0;
  int64_t width = 0;
  const int64_t* places = nullptr;
  const float* weights = nullptr;  // may be null, and are then 1
  Array of_tokens;
  Array of_choices;
};

// A choice's row becomes its weight times its token's.
struct SpreadRows {
  RoutedRows rows;
  // If present, laid out as `of_choices`. Each choice gets the product of its row and its token's.
  Array others;
  float* dots = nullptr;
};

// A token's row becomes the weighted sum of its choices', in their order.
struct CombineRows {
  RoutedRows rows;
};

}  // namespace zerotrain
