#include "models/rotary_table.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include "kernels/attention/heads.h"

namespace zerotrain {

at::Tensor rotary_table_of(const Rotary& rotary, const at::Tensor& positions,
                           std::span<const int64_t> sequence_lengths) {
  at::Tensor table = rotary_table(rotary.frequencies, rotary.amplitude, positions);
  if (!rotary.short_context || positions.numel() == 0) return table;
  // By its last position, since in generation the batch has only the end of a sequence.
  std::vector<int64_t> last_tokens;
  for (const int64_t length : sequence_lengths)
    last_tokens.insert(last_tokens.end(), length, std::ssize(last_tokens) + length - 1);
  const at::Tensor is_long =
      positions
          .index_select(0,
                        sent_to(positions.device(), at::tensor(at::ArrayRef<int64_t>(last_tokens))))
          .ge(*rotary.short_context);
  return at::where(is_long.unsqueeze(1),
                   rotary_table(rotary.long_frequencies, rotary.amplitude, positions), table);
}

}  // namespace zerotrain
