#include "kernels/attention/ragged.h"

#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>

#include <numeric>

#include "core/random.h"
#include "core/slice.h"
#include "kernels/attention/sinks.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

constexpr int64_t kNoMask = 0;
constexpr int64_t kCausalFromTopLeft = 1;
constexpr int64_t kTileRows = 128;

// Backward sums in fp32 rows. Flash takes a tile more for each sequence, and the other kernel makes
// every sequence as long as the longest. Calls are cut so that they take no more than this.
int64_t most_workspace_rows(int64_t tokens) { return 2 * tokens + 8 * kTileRows; }

// Past this many tokens, a call takes only some of the heads, so that its workspace grows no more.
constexpr int64_t kTokensWithAllHeads = 32768;

// Both kernels load 8 features at a time, and some cards have no flash backward from 193 to 255.
int64_t padded_size(int64_t head_size) {
  return head_size > 192 && head_size < 256 ? 256 : round_up(head_size, 8);
}

at::Tensor padded(const at::Tensor& heads) {
  const int64_t missing = padded_size(heads.size(-1)) - heads.size(-1);
  return missing == 0 ? heads : at::constant_pad_nd(heads, {0, missing});
}

// Neighbouring sequences that one call takes.
struct Run {
  Range tokens;
  std::vector<int32_t> starts = {0};
  int64_t longest = 0;

  void add(int64_t length) {
    tokens.end += length;
    starts.push_back(static_cast<int32_t>(tokens.size()));
    longest = std::max(longest, length);
  }

  int64_t workspace_rows_with(int64_t length, RaggedAttention kernel) const {
    const int64_t sequences = std::ssize(starts);
    return kernel == RaggedAttention::kFlash
               ? tokens.size() + length + sequences * kTileRows
               : sequences * round_up(std::max(longest, length), kTileRows);
  }
};

std::vector<Run> runs_of(std::span<const int64_t> lengths, RaggedAttention kernel) {
  const int64_t most = most_workspace_rows(std::reduce(lengths.begin(), lengths.end()));
  std::vector<Run> runs(1);
  for (const int64_t length : lengths) {
    if (const int64_t end = runs.back().tokens.end;
        runs.back().workspace_rows_with(length, kernel) > most)
      runs.push_back({.tokens = {end, end}});
    runs.back().add(length);
  }
  return runs;
}

// A kernel's forward on one run and some of the key-value heads, and what its backward needs beside
// the input and the output. LibTorch's own derivative would keep the padded and repeated operands
// too.
class Call {
 public:
  Call(RaggedAttention kernel, const Run& run, at::Tensor starts, Range kv_heads,
       int64_t all_kv_heads, const AttentionScores& scores, double dropout)
      : flash_(kernel == RaggedAttention::kFlash),
        tokens_(run.tokens),
        longest_(run.longest),
        starts_(std::move(starts)),
        kv_heads_(kv_heads),
        all_kv_heads_(all_kv_heads),
        scale_(scores.scale),
        dropout_(dropout) {
    if (longest_ > scores.window)
      std::tie(keys_before_, keys_after_) = std::pair(scores.window - 1, 0);
  }

  at::Tensor forward(const at::Tensor& qkv, int64_t heads) {
    const Tensors in = operands(qkv, heads);
    at::Tensor out;
    if (flash_) {
      std::tie(out, log_sums_, seed_, offset_, std::ignore) = at::_flash_attention_forward(
          in[0], in[1], in[2], starts_, starts_, longest_, longest_, dropout_,
          /*is_causal=*/true, /*return_debug_mask=*/false, scale_, keys_before_, keys_after_);
    } else {
      std::tie(out, log_sums_, seed_, offset_, std::ignore, std::ignore) =
          at::_efficient_attention_forward(in[0], in[1], in[2], /*bias=*/{}, starts_, starts_,
                                           longest_, longest_, dropout_, kCausalFromTopLeft,
                                           /*compute_log_sumexp=*/true, scale_);
    }
    return out.view({tokens_.size(), -1, out.size(-1)}).narrow(2, 0, qkv.size(2));
  }

  // All three are [tokens, heads, head_size], and hold the other runs too. Returns the gradients of
  // its own queries, keys and values.
  Tensors backward(const at::Tensor& qkv, const at::Tensor& out, const at::Tensor& d_out) const {
    const Tensors in = operands(qkv, out.size(1));
    const at::Tensor own_out = operand(out).contiguous();
    const at::Tensor own_d_out = operand(d_out).contiguous();
    Tensors d_in(3);
    if (flash_) {
      std::tie(d_in[0], d_in[1], d_in[2]) = at::_flash_attention_backward(
          own_d_out, in[0], in[1], in[2], own_out, log_sums_, starts_, starts_, longest_, longest_,
          dropout_, /*is_causal=*/true, seed_, offset_, scale_, keys_before_, keys_after_);
    } else {
      std::tie(d_in[0], d_in[1], d_in[2], std::ignore) = at::_efficient_attention_backward(
          own_d_out, in[0], in[1], in[2], /*bias=*/{}, own_out, starts_, starts_, longest_,
          longest_, log_sums_, dropout_, seed_, offset_, kCausalFromTopLeft,
          /*bias_requires_grad=*/false, scale_);
    }
    for (size_t i = 0; i < d_in.size(); ++i) {
      const int64_t heads = i == 0 ? own_out.size(-2) : kv_heads_.size();
      const at::Tensor by_copy =
          d_in[i].narrow(-1, 0, qkv.size(2)).view({tokens_.size(), heads, -1, qkv.size(2)});
      d_in[i] = by_copy.size(2) == 1 ? by_copy.squeeze(2) : by_copy.sum(2);
    }
    return d_in;
  }

  // Flash only. The tensors hold the other calls' parts too.
  void take_in(const at::Tensor& sinks, const at::Tensor& out) const {
    take_in_sinks(own_part(out), log_sums_.t(), own_heads(sinks));
  }
  void add_gradient(const at::Tensor& d_sinks, const at::Tensor& sinks, const at::Tensor& out,
                    const at::Tensor& d_out) const {
    own_heads(d_sinks).add_(
        gradient_of_sinks(own_part(out), own_part(d_out), log_sums_.t(), own_heads(sinks)));
  }

  // Of queries, keys or values.
  at::Tensor own_part(const at::Tensor& all) const {
    const Range heads = kv_heads_.scaled(all.size(1) / all_kv_heads_);
    return all.narrow(0, tokens_.begin, tokens_.size()).narrow(1, heads.begin, heads.size());
  }

 private:
  at::Tensor own_heads(const at::Tensor& all) const {
    const Range heads = kv_heads_.scaled(all.size(0) / all_kv_heads_);
    return all.narrow(0, heads.begin, heads.size());
  }

  at::Tensor operand(const at::Tensor& all) const {
    return flash_ ? padded(own_part(all)) : padded(own_part(all)).unsqueeze(0);
  }

  Tensors operands(const at::Tensor& qkv, int64_t heads) const {
    Tensors parts = Heads::of(qkv, heads).parts;
    for (at::Tensor& part : parts) {
      part = operand(part);
      // The memory-efficient kernel cannot share a key-value head.
      if (!flash_ && part.size(2) != parts[0].size(2))
        part = part.repeat_interleave(heads / all_kv_heads_, 2);
    }
    return parts;
  }

  bool flash_;
  Range tokens_;
  int64_t longest_;
  at::Tensor starts_;
  Range kv_heads_;
  int64_t all_kv_heads_;
  double scale_;
  double dropout_;
  std::optional<int64_t> keys_before_;
  std::optional<int64_t> keys_after_;
  at::Tensor log_sums_;
  at::Tensor seed_;  // of dropout, and so is the offset
  at::Tensor offset_;
};

std::vector<Call> calls_for(RaggedAttention kernel, const at::Tensor& qkv, int64_t heads,
                            const Sequences& sequences, const AttentionScores& scores,
                            double dropout) {
  const int64_t kv_heads = (qkv.size(1) - heads) / 2;
  const int64_t at_once = std::max<int64_t>(kv_heads * kTokensWithAllHeads / qkv.size(0), 1);
  std::vector<Call> calls;
  Tensors own_starts;
  Tensors& starts = sequences.starts != nullptr ? *sequences.starts : own_starts;
  const std::vector<Run> runs = runs_of(sequences.lengths, kernel);
  for (size_t i = 0; i < runs.size(); ++i) {
    if (i == starts.size())
      starts.push_back(sent_to(qkv.device(), at::tensor(at::ArrayRef(runs[i].starts))));
    for (int64_t first = 0; first < kv_heads; first += at_once) {
      calls.emplace_back(kernel, runs[i], starts[i],
                         Range{first, std::min(first + at_once, kv_heads)}, kv_heads, scores,
                         dropout);
    }
  }
  return calls;
}

Tensors backward_of(const std::vector<Call>& calls, const at::Tensor& qkv, const at::Tensor& out,
                    const at::Tensor& d_out) {
  if (calls.size() == 1) return calls[0].backward(qkv, out, d_out);
  Tensors d_in = Heads::of(qkv.new_empty(qkv.sizes()), out.size(1)).parts;
  for (const Call& call : calls) {
    const Tensors own = call.backward(qkv, out, d_out);
    for (size_t i = 0; i < d_in.size(); ++i) call.own_part(d_in[i]).copy_(own[i]);
  }
  return d_in;
}

}  // namespace

bool can_compute(RaggedAttention kernel, int64_t longest, const AttentionScores& scores) {
  if (kernel == RaggedAttention::kNone || scores.cap > 0) return false;
  return kernel == RaggedAttention::kFlash || longest <= scores.window;
}

at::Tensor ragged_attention(RaggedAttention kernel, const Heads& heads, const Sequences& sequences,
                            const AttentionScores& scores, const Dropout& dropout) {
  const at::Tensor qkv = heads.packed;
  return record(heads.operands(), [&]() -> Recorded {
    std::optional<BorrowedGenerator> generator;
    if (dropout) {
      generator.emplace(qkv.device(),
                        KeyedRandom(dropout.key).with(dropout.batch_key).bits(dropout.first));
    }
    std::vector<Call> calls =
        calls_for(kernel, qkv, heads.count(), sequences, scores, dropout.rate);
    at::Tensor out;
    if (calls.size() == 1) {
      out = calls[0].forward(qkv, heads.count()).contiguous();
    } else {
      out = qkv.new_empty({qkv.size(0), heads.count(), qkv.size(2)});
      for (Call& call : calls) call.own_part(out).copy_(call.forward(qkv, heads.count()));
    }
    const at::Tensor sinks = heads.sinks;
    for (const Call& call : calls) {
      if (sinks.defined()) call.take_in(sinks, out);
    }
    return {{out.flatten(1)}, [=, kept_out = out.detach()](const Tensors& gradients) -> Tensors {
              const at::Tensor d_out = gradients[0].reshape_as(kept_out);
              Tensors d_in = backward_of(calls, qkv, kept_out, d_out);
              if (!sinks.defined()) return d_in;
              d_in.push_back(sinks.new_zeros(sinks.sizes(), at::kFloat));
              for (const Call& call : calls) call.add_gradient(d_in.back(), sinks, kept_out, d_out);
              return d_in;
            }};
  })[0];
}

// The heads that share keys go in as the queries of one head, so no key is repeated.
at::Tensor attention_of_one_token(RaggedAttention kernel, const Tensors& qkv, float scale) {
  const at::Tensor queries =
      padded(qkv[0].unflatten(1, {qkv[1].size(1), -1}).transpose(1, 2)).contiguous();
  const at::Tensor keys = padded(qkv[1]).unsqueeze(0);
  const at::Tensor values = padded(qkv[2]).unsqueeze(0);
  const at::Tensor out =
      kernel == RaggedAttention::kFlash
          ? std::get<0>(at::_flash_attention_forward(
                queries, keys, values, {}, {}, queries.size(1), keys.size(1), /*dropout_p=*/0,
                /*is_causal=*/false, /*return_debug_mask=*/false, scale))
          : std::get<0>(at::_efficient_attention_forward(queries, keys, values, /*bias=*/{}, {}, {},
                                                         {}, {}, /*dropout_p=*/0, kNoMask,
                                                         /*compute_log_sumexp=*/false, scale));
  return out.narrow(3, 0, qkv[0].size(2)).transpose(1, 2).flatten(1);
}

int64_t ragged_tokens_at_once(int64_t tokens, int64_t kv_heads) {
  return std::min(tokens, std::max(kTokensWithAllHeads, ceil_div(tokens, kv_heads)));
}

int64_t ragged_attention_workspace(int64_t tokens, int64_t heads, int64_t head_size) {
  return most_workspace_rows(tokens) * heads * round_up(head_size, 64) * int64_t{sizeof(float)};
}

}  // namespace zerotrain
