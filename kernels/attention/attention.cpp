#include "kernels/attention/attention.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "device/device.h"
#include "kernels/array.h"
#include "kernels/attention/blockwise.h"
#include "kernels/attention/cudnn.h"
#include "kernels/attention/ragged.h"
#include "kernels/attention/shared_prefixes.h"
#include "kernels/attention/sinks.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

// PyTorch's SDPA runs only on a CPU, because on a GPU it would choose a kernel that has not been
// checked.
bool sdpa_can_compute(const Heads& heads, int64_t longest, const AttentionScores& scores) {
  return heads.packed.is_cpu() && scores.softcap <= 0 && !heads.sinks.defined() &&
         longest <= scores.window;
}

// Attention over `count` sequences of one length, from their queries, keys and values.
at::Tensor sdpa(Tensors qkv, int64_t count, float scale) {
  const at::ScalarType dtype = qkv[0].scalar_type();
  const int64_t heads = qkv[0].size(1);
  for (at::Tensor& part : qkv) {
    if (!cpu_computes_in(dtype_of(part))) part = part.to(at::kFloat);
    if (part.size(1) != heads) part = part.repeat_interleave(heads / part.size(1), 1);
    part = part.unflatten(0, {count, -1}).transpose(1, 2);
  }
  const at::Tensor mixed =
      at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], /*attn_mask=*/{}, /*dropout_p=*/0,
                                       /*is_causal=*/true, scale);
  return mixed.transpose(1, 2).flatten(0, 1).flatten(1).to(dtype);
}

// The memory-efficient kernel pads its log-sum-exps, so attention sinks cannot be applied to them.
RaggedAttention ragged_kernel(const Kernels& kernels, const Heads& heads) {
  const RaggedAttention kernel =
      heads.packed.size(2) > kWidestFlashHead
          ? kernels.wide_attention
          : kernels.ragged_attention[static_cast<size_t>(dtype_of(heads.packed))];
  return heads.sinks.defined() && kernel != RaggedAttention::kFlash ? RaggedAttention::kNone
                                                                    : kernel;
}

at::Tensor sdpa_of_each_length(const Tensors& qkv, std::span<const int64_t> lengths, float scale) {
  std::vector<int64_t> counts;  // the size of each run of sequences of equal length
  std::vector<int64_t> tokens;
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (i == 0 || lengths[i] != lengths[i - 1]) {
      counts.push_back(0);
      tokens.push_back(0);
    }
    ++counts.back();
    tokens.back() += lengths[i];
  }
  if (counts.size() == 1) return sdpa(qkv, counts[0], scale);

  Tensors outputs = qkv[0].split_with_sizes(tokens);
  const Tensors keys = qkv[1].split_with_sizes(tokens);
  const Tensors values = qkv[2].split_with_sizes(tokens);
  for (size_t i = 0; i < counts.size(); ++i)
    outputs[i] = sdpa({outputs[i], keys[i], values[i]}, counts[i], scale);
  return at::cat(outputs);
}

at::Tensor fused_attention(const Kernels& kernels, const Heads& all,
                           const SequenceLayout& sequences, const AttentionScores& scores,
                           const Dropout& dropout) {
  const at::Tensor qkv = all.packed;
  const int64_t heads = all.count();
  ZEROTRAIN_ASSERT(sequences.query_offsets.back() == qkv.size(0));
  std::optional<GatheredKeys> keys;
  if (sequences.shares_prefixes()) keys.emplace(all, sequences);
  const auto gather = [keys] { return keys ? keys->gather() : at::Tensor(); };
  return record(all.operands(), [&]() -> Recorded {
    const at::Tensor out = qkv.new_empty({qkv.size(0), heads * qkv.size(2)});
    const at::Tensor log_sum_exps = qkv.new_empty({qkv.size(0), heads}, at::kFloat);
    const auto operation = [=, kept_out = out.detach()](const at::Tensor& gathered) {
      return AttentionForward{.starts = sequences.query_offsets.data(),
                              .key_starts = sequences.key_offsets.data(),
                              .sequences = sequences.count(),
                              .heads = heads,
                              .kv_heads = (qkv.size(1) - heads) / 2,
                              .head_size = qkv.size(2),
                              .scores = scores,
                              .dropout = dropout.mask(),
                              .qkv = array_of(qkv),
                              .gathered = array_of(gathered),
                              .out = array_of(kept_out),
                              .log_sum_exps = log_sum_exps.data_ptr<float>()};
    };
    kernels.attention_forward(operation(gather()));
    const at::Tensor by_head = out.detach().view({-1, heads, qkv.size(2)});
    const at::Tensor sinks = all.sinks;
    if (sinks.defined()) apply_sinks(by_head, log_sum_exps, sinks);
    return {{out}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor d_out = gradients[0].contiguous();
              const at::Tensor d_qkv = qkv.new_empty(qkv.sizes());
              const at::Tensor gathered = gather();
              const at::Tensor d_gathered = keys ? qkv.new_empty(gathered.sizes()) : gathered;
              kernels.attention_backward(
                  {operation(gathered), array_of(d_out), array_of(d_qkv), array_of(d_gathered)});
              Heads d_heads = Heads::of(d_qkv, heads);
              if (keys) std::ranges::copy(keys->summed(d_gathered), d_heads.parts.begin() + 1);
              if (sinks.defined())
                d_heads.sinks =
                    gradient_of_sinks(by_head, d_out.view_as(by_head), log_sum_exps, sinks);
              return d_heads.operands();
            }};
  })[0];
}

}  // namespace

at::Tensor causal_attention(const Kernels& kernels, const Heads& heads,
                            const SequenceLayout& sequences, const AttentionScores& scores,
                            const Dropout& dropout) {
  ZEROTRAIN_ASSERT(sequences.shares_prefixes() ? !dropout
                                               : sequences.key_offsets == sequences.query_offsets);
  const std::vector<int64_t> lengths = sequences.query_lengths();
  if (lengths.empty()) return heads.parts[0].flatten(1);
  if (kernels.attention_forward != nullptr)
    return fused_attention(kernels, heads, sequences, scores, dropout);
  const RaggedAttention ragged = ragged_kernel(kernels, heads);
  if (sequences.shares_prefixes()) {
    return ragged == RaggedAttention::kFlash && flash_can_share(heads, sequences, scores)
               ? flash_with_shared_prefixes(heads, sequences, scores)
               : attention_with_repeated_prefixes(kernels, heads, sequences, scores);
  }
  const int64_t longest = std::ranges::max(lengths);
  if (can_compute(ragged, longest, scores) && (!dropout || can_drop(ragged, heads, longest)))
    return ragged_attention(ragged, heads, sequences, scores, dropout, kernels.cudnn);
  if (!dropout && sdpa_can_compute(heads, longest, scores))
    return sdpa_of_each_length(heads.parts, lengths, scores.scale);
  return blockwise_attention(kernels, heads, sequences, scores, dropout);
}

// Which kernel a GPU will choose is not known here, and only flash supports a sliding window.
int64_t attention_workspace(const AttentionShape& shape, int64_t element_bytes,
                            const AttentionScores& scores) {
  int64_t most = 0;
  if (can_compute(RaggedAttention::kFlash, shape.tokens, scores)) {
    most = std::max(ragged_attention_workspace(shape, element_bytes),
                    cudnn_attention_workspace(shape, element_bytes));
  }
  if (shape.has_sinks || !can_compute(RaggedAttention::kMemoryEfficient, shape.tokens, scores))
    most = std::max(most, blockwise_attention_workspace(shape, element_bytes, scores.window));
  return most;
}

}  // namespace zerotrain
