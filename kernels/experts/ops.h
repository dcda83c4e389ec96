// The fused operations of MoE. A routed token is one token's use of one expert.
#pragma once

#include "kernels/device_code.h"
#include "kernels/ops.h"

namespace zerotrain {

// Each token chooses the `top_k` experts with the highest logits, and ties go to the earlier
// expert. The routing weights are a softmax over the chosen experts if `renormalizes` is set, and
// otherwise over all experts.
struct Routing {
  int64_t tokens = 0;
  int64_t experts = 0;
  int64_t top_k = 0;
  bool renormalizes = false;
  Array logits;
  int64_t* ids = nullptr;    // [tokens, top_k]
  float* weights = nullptr;  // [tokens, top_k]
};

struct RoutingBackward {
  Routing forward;
  const float* d_weights = nullptr;
  Array d_logits;
};

// A GPU sorts the routed tokens in at most this many segments.
constexpr int64_t kSortSegments = 256;

// The place of a routed token that has no row, because its expert is on another rank.
constexpr int64_t kElsewhere = -1;

// Gives a row to each token that is routed to one of `experts` consecutive experts, by a stable
// sort on its expert.
struct SortRoutedTokens {
  int64_t routed_tokens = 0;
  int64_t rows = 0;  // how many of them there are for those experts
  int64_t first_expert = 0;
  int64_t experts = 0;
  const int64_t* ids = nullptr;
  int64_t* places = nullptr;   // each routed token's row, or kElsewhere
  int64_t* order = nullptr;    // each row's routed token
  int32_t* ends = nullptr;     // where each expert's rows end
  Array counts;                // each expert's number of rows, in fp32
  int32_t* scratch = nullptr;  // [kSortSegments, experts]
};

// `even_share`, for kernels.
struct Share {
  ZEROTRAIN_DEVICE Share(int64_t total, int64_t parts, int64_t index)
      : begin(total / parts * index + (index < total % parts ? index : total % parts)),
        end(begin + total / parts + (index < total % parts ? 1 : 0)) {}

  int64_t begin;
  int64_t end;
};

// Finds the ranks to which each token must go, where the ranks hold even shares of the experts.
struct FindRanks {
  int64_t tokens = 0;
  int64_t top_k = 0;
  int64_t experts = 0;
  int64_t ranks = 0;
  int64_t segments = 0;  // the tokens are counted in this many even shares
  const int64_t* ids = nullptr;
  // [tokens, ranks]: the rank if it holds any of the token's experts, and otherwise kElsewhere.
  int64_t* destinations = nullptr;
  // fp32 [segments, ranks, 2]: how many tokens go to the rank, and how many routed tokens they
  // make.
  Array counts;
};

// The operands for converting between a row for each token and a row for each routed token.
struct RoutedRows {
  int64_t tokens = 0;
  int64_t top_k = 0;
  int64_t rows = 0;  // how many routed tokens have a place
  int64_t hidden_size = 0;
  const int64_t* places = nullptr;
  Array of_tokens;
  Array of_routed_tokens;
};

// Dispatch: a routed token's row becomes a copy of its token's row.
struct SpreadRows {
  RoutedRows rows;
};

// An activation, whose result is multiplied by the routing weight of the row's routed token.
struct ActivateRouted {
  ActivationForward activation;
  int64_t routed_tokens = 0;  // the number of weights; some may have no row
  const int64_t* order = nullptr;
  const float* weights = nullptr;
};

struct ActivateRoutedBackward {
  ActivateRouted forward;  // its `out` holds the output's gradient
  Array d_x;
  float* d_weights = nullptr;
};

// A token's row becomes the sum of its routed tokens' rows, added in top-k order.
struct CombineRows {
  RoutedRows rows;
  bool adds = false;  // to what the token's row holds
};

// Adds each expert's row of `terms` to its row of `sums`, or without `adds` writes it there. The
// terms of an expert that has no tokens are undefined, and count as zero.
struct AddExpertTerms {
  int64_t experts = 0;
  int64_t columns = 0;
  bool adds = false;
  Array counts;  // each expert's number of tokens, in fp32
  Array terms;
  Array sums;
};

}  // namespace zerotrain
