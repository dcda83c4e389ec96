#include "models/rope_table.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include "kernels/attention/heads.h"

namespace zerotrain {

at::Tensor rope_table_of(const Rope& rope, const ForwardContext& context) {
  const at::Tensor& positions = context.batch.positions;
  const SequenceLayout& sequences = context.tile.sequences;
  at::Tensor table = rope_table(rope.frequencies, rope.amplitude, positions);
  if (!rope.short_context) return table;
  // In generation the batch has only the end of a sequence, so its keys tell how long it is.
  std::vector<int64_t> sequence_lengths;  // for each token
  const std::vector<int64_t> keys = sequences.key_lengths();
  for (int64_t i = 0; i < sequences.count(); ++i)
    sequence_lengths.resize(sequences.query_offsets[i + 1], keys[i]);
  const Range own = context.own_tokens;
  const at::Tensor is_long = at::tensor(at::ArrayRef(sequence_lengths))
                                 .slice(0, own.begin, own.end)
                                 .gt(*rope.short_context);
  if (!is_long.any().item<bool>()) return table;
  return at::where(sent_to(positions.device(), is_long).unsqueeze(1),
                   rope_table(rope.long_frequencies, rope.amplitude, positions), table);
}

}  // namespace zerotrain
