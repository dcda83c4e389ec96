#include "kernels/attention/shared_prefixes.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "kernels/attention/ragged.h"
#include "kernels/attention/sinks.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

void append_range(std::vector<int64_t>& numbers, int64_t first, int64_t count) {
  for (int64_t i = 0; i < count; ++i) numbers.push_back(first + i);
}

at::Tensor rows_of_keys(const SequenceLayout& sequences) {
  const std::vector<int64_t> queries = sequences.query_lengths();
  const std::vector<int64_t> keys = sequences.key_lengths();
  std::vector<int64_t> rows;
  for (int64_t i = 0; i < sequences.count(); ++i) {
    if (keys[i] > queries[i])
      append_range(rows, sequences.prefix_starts.at(i), keys[i] - queries[i]);
    append_range(rows, sequences.query_offsets[i], queries[i]);
  }
  return at::tensor(at::ArrayRef(rows));
}

// Where each token lies among the gathered keys, as a part of its own sequence.
at::Tensor places_of_queries(const SequenceLayout& sequences) {
  const std::vector<int64_t> queries = sequences.query_lengths();
  std::vector<int64_t> places;
  for (int64_t i = 0; i < sequences.count(); ++i)
    append_range(places, sequences.key_offsets[i + 1] - queries[i], queries[i]);
  return at::tensor(at::ArrayRef(places));
}

}  // namespace

GatheredKeys::GatheredKeys(const Heads& heads, const SequenceLayout& sequences)
    : of_tokens_(heads.packed.slice(1, heads.count())),
      rows_(sequences.upload_once(SequenceLayout::Upload::kKeyRows, [&] {
        return sent_to(heads.packed.device(), rows_of_keys(sequences));
      })) {}

Tensors GatheredKeys::summed(const at::Tensor& gradient) const {
  return of_tokens_.new_zeros(of_tokens_.sizes(), at::kFloat)
      .index_add_(0, rows_, gradient.to(at::kFloat))
      .to(gradient.scalar_type())
      .chunk(2, 1);
}

bool flash_can_share(const Heads& heads, const SequenceLayout& sequences,
                     const AttentionScores& scores) {
  return can_compute(RaggedAttention::kFlash, sequences.key_offsets.back(), scores) &&
         fits_one_flash_call(sequences.key_offsets.back(), sequences.count(), heads.packed.size(2));
}

// Flash aligns its causal mask with a sequence's last query and last key.
at::Tensor flash_with_shared_prefixes(const Heads& heads, const SequenceLayout& sequences,
                                      const AttentionScores& scores) {
  const GatheredKeys keys(heads, sequences);
  const at::Tensor both_offsets = sequences.upload_once(SequenceLayout::Upload::kBothOffsets, [&] {
    const at::Tensor on_host = at::cat({at::tensor(at::ArrayRef(sequences.query_offsets)),
                                        at::tensor(at::ArrayRef(sequences.key_offsets))});
    return sent_to(heads.packed.device(), on_host.to(at::kInt));
  });
  const Tensors starts = both_offsets.chunk(2);
  const int64_t most_queries = std::ranges::max(sequences.query_lengths());
  const int64_t most_keys = std::ranges::max(sequences.key_lengths());
  std::optional<int64_t> before;
  std::optional<int64_t> after;
  if (most_keys > scores.window) std::tie(before, after) = std::pair(scores.window - 1, 0);
  const at::Tensor queries = heads.packed.slice(1, 0, heads.count());
  const at::Tensor sinks = heads.sinks;

  return record(heads.operands(), [&]() -> Recorded {
    const Tensors gathered = keys.gather().chunk(2, 1);
    const auto [out, log_sum_exps, seed, offset, mask] = at::_flash_attention_forward(
        queries, gathered[0], gathered[1], starts[0], starts[1], most_queries, most_keys,
        /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, scores.scale, before,
        after);
    if (sinks.defined()) apply_sinks(out, log_sum_exps.t(), sinks);
    const Tensors kept = {out.detach(), log_sum_exps, seed, offset};
    return {{out.flatten(1)}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor d_out = gradients[0].reshape_as(kept[0]).contiguous();
              const Tensors again = keys.gather().chunk(2, 1);
              const auto [d_queries, d_keys, d_values] = at::_flash_attention_backward(
                  d_out, queries, again[0], again[1], kept[0], kept[1], starts[0], starts[1],
                  most_queries, most_keys, /*dropout_p=*/0, /*is_causal=*/true, kept[2], kept[3],
                  scores.scale, before, after);
              const Tensors summed = keys.summed(at::cat({d_keys, d_values}, 1));
              return {d_queries, summed[0], summed[1],
                      sinks.defined() ? gradient_of_sinks(kept[0], d_out, kept[1].t(), sinks)
                                      : at::Tensor()};
            }};
  })[0];
}

at::Tensor attention_with_repeated_prefixes(const Kernels& kernels, const Heads& heads,
                                            const SequenceLayout& sequences,
                                            const AttentionScores& scores) {
  SequenceLayout repeated = SequenceLayout::of(sequences.key_lengths());
  repeated.uploaded = sequences.uploaded;
  const at::Tensor rows = GatheredKeys(heads, sequences).rows();
  const at::Tensor places = sent_to(rows.device(), places_of_queries(sequences));
  return recomputed(heads.operands(), [=, &kernels](const Tensors& operands) -> Tensors {
    const at::Tensor qkv = at::cat({operands[0], operands[1], operands[2]}, 1);
    Heads whole = Heads::of(qkv.index_select(0, rows), operands[0].size(1));
    whole.sinks = operands[3];
    return {causal_attention(kernels, whole, repeated, scores).index_select(0, places)};
  })[0];
}

}  // namespace zerotrain
