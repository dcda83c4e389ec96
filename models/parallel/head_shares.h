// How tensor parallelism and sequence parallelism divide heads among ranks.
#pragma once

#include "core/slice.h"

namespace zerotrain {

// Consecutive query heads share a key-value head. In Gated DeltaNet the value heads take the place
// of the query heads.
struct HeadCounts {
  int64_t query = 0;
  int64_t key_value = 0;
};

struct HeadShare {
  HeadCounts counts() const { return {query.size(), key_value.size()}; }

  Range query;
  Range key_value;
  Range ranks;  // those that have the same key-value heads
};

// Heads stay whole, so the shares may be uneven. There must be a query head for each rank.
HeadShare share_of_heads(HeadCounts heads, int ranks, int rank);

// The fewest query heads that any of the ranks gets.
int64_t fewest_query_heads(HeadCounts heads, int ranks);

}  // namespace zerotrain
