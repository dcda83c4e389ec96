#include "models/parallel/head_shares.h"

namespace zerotrain {

HeadShare share_of_heads(HeadCounts heads, int ranks, int rank) {
  const int64_t group = heads.query / heads.key_value;
  if (heads.key_value >= ranks) {
    const Range key_value = even_share(heads.key_value, ranks, rank);
    return {key_value.scaled(group), key_value, {rank, rank + 1}};
  }
  // There are more ranks than KV heads, so each KV head gets a set of ranks, which divide its query
  // heads among them.
  int64_t head = 0;
  while (even_share(ranks, heads.key_value, head).end <= rank) ++head;
  const Range set = even_share(ranks, heads.key_value, head);
  return {
      even_share(group, set.size(), rank - set.begin).shifted(head * group), {head, head + 1}, set};
}

int64_t fewest_query_heads(HeadCounts heads, int ranks) {
  int64_t fewest = heads.query;
  for (int rank = 0; rank < ranks; ++rank)
    fewest = std::min(fewest, share_of_heads(heads, ranks, rank).query.size());
  return fewest;
}

}  // namespace zerotrain
