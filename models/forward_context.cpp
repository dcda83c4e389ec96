#include "models/forward_context.h"

namespace zerotrain {

// Generation does not split its tokens, since it takes too few at a time. Its expert-parallel
// ranks all have the same tokens.
ForwardContext::ForwardContext(const BlockContext& block)
    : EngineContext(*block.engine),
      tile(TokenBatch::from(block.batch)),
      is_split(mesh.sequence().size() > 1 && cached == nullptr && tile.ids.size(0) > 0),
      own_tokens(is_split
                     ? even_share(tile.ids.size(0), mesh.sequence().size(), mesh.sequence().rank())
                     : Range{0, tile.ids.size(0)}),
      training(block.training) {
  if (cached != nullptr) tile.sequences = cached->sequences;
  tile.sequences.uploaded = uploaded_offsets;
  const bool needs_placeholder =
      own_tokens.empty() && cached == nullptr && (is_split || mesh.experts().size() > 1);
  batch = tile;
  if (needs_placeholder) accumulators.reset();
  if (!needs_placeholder && !is_split) return;
  for (at::Tensor* input : {&batch.ids, &batch.positions, &batch.dropout_keys}) {
    *input = needs_placeholder ? input->new_zeros({1})
                               : input->narrow(0, own_tokens.begin, own_tokens.size());
  }
  if (is_split) return;
  batch.sequences.add(1, 1);
  tile = batch;
}

Range ForwardContext::own_targets() const {
  if (!is_split) return {0, tile.target_rows.size(0)};
  const at::Tensor on_host = TokenBatch::from(given).target_rows.cpu().contiguous();
  const std::span rows(on_host.data_ptr<int64_t>(), on_host.numel());
  return {std::ranges::lower_bound(rows, own_tokens.begin) - rows.begin(),
          std::ranges::lower_bound(rows, own_tokens.end) - rows.begin()};
}

}  // namespace zerotrain
