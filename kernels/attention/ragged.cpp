#include "kernels/attention/ragged.h"

#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>

#include <numeric>

#include "core/random.h"
#include "core/slice.h"
#include "kernels/attention/cudnn.h"
#include "kernels/attention/sinks.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

constexpr int64_t kCausalFromTopLeft = 1;
constexpr int64_t kTileRows = 128;

// Backward accumulates in an fp32 workspace. Flash needs an extra tile of rows for each sequence,
// and the memory-efficient kernel makes every sequence as long as the longest. The sequences are
// divided among calls so that no call needs more rows than this.
int64_t most_workspace_rows(int64_t tokens) { return 2 * tokens + 8 * kTileRows; }

// A padded batch copies its operands. With at most this many rows, the copies take no more memory
// than is planned for a call that has all the tokens.
int64_t most_padded_rows(int64_t tokens) { return std::max(tokens / 4, 4 * kTileRows); }

// Past this many tokens, a call takes only some of the heads, so that its workspace grows no more.
constexpr int64_t kTokensWithAllHeads = 32768;

// How many query heads a call takes: all those of some key-value heads, or some of those of one.
int64_t heads_in_a_call(int64_t tokens, int64_t heads, int64_t kv_heads) {
  const int64_t group = heads / kv_heads;
  const int64_t most =
      std::clamp<int64_t>(heads * kTokensWithAllHeads / std::max<int64_t>(tokens, 1), 1, heads);
  return most < group ? most : most - most % group;
}

// The heads that one call takes.
struct CallHeads {
  int64_t group() const { return all_queries / all_key_values; }
  Range key_values() const { return {queries.begin / group(), ceil_div(queries.end, group())}; }

  Range queries;
  int64_t all_queries;
  int64_t all_key_values;
};

// Both kernels load 8 elements of a head at a time, and some GPUs have no flash backward for head
// sizes from 193 to 255.
int64_t padded_size(int64_t head_size) {
  return head_size > 192 && head_size < 256 ? 256 : round_up(head_size, 8);
}

at::Tensor padded(const at::Tensor& heads) {
  const int64_t missing = padded_size(heads.size(-1)) - heads.size(-1);
  return missing == 0 ? heads : at::constant_pad_nd(heads, {0, missing});
}

// How the sequences are described to a kernel.
using Form = SequenceLayout::Upload;

// With dropout the memory-efficient kernel gets a batch of one length. Given offsets, it draws
// other masks in backward than in forward (pytorch#115590).
Form form_of(RaggedAttention kernel, bool drops) {
  if (kernel == RaggedAttention::kFlash) return Form::kFlashOffsets;
  return drops ? Form::kEfficientBatch : Form::kEfficientOffsets;
}

// Neighbouring sequences that one call takes.
struct Run {
  Range tokens;
  std::vector<int32_t> starts = {0};
  int64_t longest = 0;
  std::optional<CudnnBatch> cudnn;  // if set, the run is this batch, and needs no offsets

  int64_t count() const { return std::ssize(starts) - 1; }

  void add(int64_t length) {
    tokens.end += length;
    starts.push_back(static_cast<int32_t>(tokens.size()));
    longest = std::max(longest, length);
  }

  bool can_add(int64_t length, Form form, int64_t all_tokens) const {
    const int64_t sequences = count() + 1;
    const int64_t most = most_workspace_rows(all_tokens);
    if (form == Form::kFlashOffsets) return tokens.size() + length + sequences * kTileRows <= most;
    const int64_t rows = sequences * std::max(longest, length);
    const bool pads = form == Form::kEfficientBatch && rows > tokens.size() + length;
    return sequences * round_up(std::max(longest, length), kTileRows) <= most &&
           (!pads || rows <= most_padded_rows(all_tokens));
  }

  // What the GPU must know: where each sequence starts, or in a batch where each token lies.
  std::vector<int32_t> indices(Form form) const {
    if (cudnn) return {};
    if (form != Form::kEfficientBatch) return starts;
    std::vector<int32_t> places(tokens.size());
    for (int64_t i = 0; i < count(); ++i)
      std::iota(places.begin() + starts[i], places.begin() + starts[i + 1], i * longest);
    return places;
  }
};

std::vector<Run> runs_of(std::span<const int64_t> lengths, Form form, const CudnnLengths& cudnn) {
  const int64_t all_tokens = std::reduce(lengths.begin(), lengths.end());
  const std::vector<CudnnBatch> batches = cudnn_batches(cudnn, lengths);
  auto batch = batches.begin();
  std::vector<Run> runs;
  for (size_t i = 0; i < lengths.size();) {
    const int64_t end = runs.empty() ? 0 : runs.back().tokens.end;
    if (batch != batches.end() && batch->tokens.begin == end) {
      runs.push_back({.tokens = batch->tokens, .cudnn = *batch});
      i += (batch++)->count;
      continue;
    }
    if (runs.empty() || runs.back().cudnn || !runs.back().can_add(lengths[i], form, all_tokens))
      runs.push_back({.tokens = {end, end}});
    runs.back().add(lengths[i++]);
  }
  return runs;
}

// Uploads each run's indices. Layers may differ in their form, and each form divides the sequences
// into different runs, so `sequences` keeps a copy for each form.
Tensors indices_on(at::Device device, const std::vector<Run>& runs, Form form,
                   const SequenceLayout& sequences) {
  std::vector<int32_t> all;
  std::vector<int64_t> sizes;
  for (const Run& run : runs) {
    const std::vector<int32_t> indices = run.indices(form);
    all.insert(all.end(), indices.begin(), indices.end());
    sizes.push_back(std::ssize(indices));
  }
  const at::Tensor sent = sequences.upload_once(form, [&] {
    const at::ScalarType type = form == Form::kEfficientBatch ? at::kLong : at::kInt;
    return sent_to(device, at::tensor(at::ArrayRef(all)).to(type));
  });
  return sent.split_with_sizes(sizes);
}

// A kernel's forward on one run and some of the heads, and what its backward needs beside
// the input and the output. LibTorch's own derivative would keep the padded and repeated operands
// too.
class Call {
 public:
  Call(Form form, const Run& run, const at::Tensor& indices, CallHeads heads,
       const AttentionScores& scores, double dropout)
      : flash_(form == Form::kFlashOffsets),
        tokens_(run.tokens),
        longest_(run.longest),
        heads_(heads),
        scale_(scores.scale),
        dropout_(dropout) {
    if (form != Form::kEfficientBatch) {
      starts_ = indices;
    } else if (batch_ = run.count(); batch_ * longest_ > tokens_.size()) {
      places_ = indices;
    }
    if (run.cudnn) cudnn_.emplace(*run.cudnn, scores.scale);
    if (longest_ > scores.window)
      std::tie(keys_before_, keys_after_) = std::pair(scores.window - 1, 0);
  }

  at::Tensor forward(const at::Tensor& qkv, int64_t heads) {
    if (cudnn_) return cudnn_->forward(qkv, heads);
    const Tensors in = operands(qkv, heads);
    at::Tensor out;
    if (flash_) {
      std::tie(out, log_sum_exps_, seed_, offset_, std::ignore) = at::_flash_attention_forward(
          in[0], in[1], in[2], starts_, starts_, longest_, longest_, dropout_,
          /*is_causal=*/true, /*return_debug_mask=*/false, scale_, keys_before_, keys_after_);
    } else {
      std::tie(out, log_sum_exps_, seed_, offset_, std::ignore, std::ignore) =
          at::_efficient_attention_forward(in[0], in[1], in[2], /*bias=*/{}, starts_, starts_,
                                           longest_, longest_, dropout_, kCausalFromTopLeft,
                                           /*compute_log_sumexp=*/true, scale_);
    }
    return by_token(out, qkv.size(2));
  }

  // The arguments are [tokens, heads, head_size], and hold the other runs too. Returns the
  // gradients of this call's queries, keys and values.
  Tensors backward(const at::Tensor& qkv, const at::Tensor& out, const at::Tensor& d_out) const {
    if (cudnn_) return cudnn_->backward(qkv, out, d_out);
    const Tensors in = operands(qkv, out.size(1));
    const at::Tensor own_out = operand(out).contiguous();
    const at::Tensor own_d_out = operand(d_out).contiguous();
    Tensors d_in(3);
    if (flash_) {
      std::tie(d_in[0], d_in[1], d_in[2]) = at::_flash_attention_backward(
          own_d_out, in[0], in[1], in[2], own_out, log_sum_exps_, starts_.value(), starts_.value(),
          longest_, longest_, dropout_, /*is_causal=*/true, seed_, offset_, scale_, keys_before_,
          keys_after_);
    } else {
      std::tie(d_in[0], d_in[1], d_in[2], std::ignore) = at::_efficient_attention_backward(
          own_d_out, in[0], in[1], in[2], /*bias=*/{}, own_out, starts_, starts_, longest_,
          longest_, log_sum_exps_, dropout_, seed_, offset_, kCausalFromTopLeft,
          /*bias_requires_grad=*/false, scale_);
    }
    for (size_t i = 0; i < d_in.size(); ++i) {
      const int64_t heads = i == 0 ? own_out.size(-2) : heads_.key_values().size();
      const at::Tensor by_copy = by_token(d_in[i], qkv.size(2)).unflatten(1, {heads, -1});
      d_in[i] = by_copy.size(2) == 1 ? by_copy.squeeze(2) : by_copy.sum(2);
    }
    return d_in;
  }

  // Attention sinks work with flash only. The tensors hold the other calls' parts too.
  void apply_own_sinks(const at::Tensor& sinks, const at::Tensor& out) const {
    apply_sinks(own_part(out), log_sum_exps_.t(), own_heads(sinks));
  }
  void add_gradient(const at::Tensor& d_sinks, const at::Tensor& sinks, const at::Tensor& out,
                    const at::Tensor& d_out) const {
    own_heads(d_sinks).add_(
        gradient_of_sinks(own_part(out), own_part(d_out), log_sum_exps_.t(), own_heads(sinks)));
  }

  bool has_all_heads() const { return heads_.queries.size() == heads_.all_queries; }
  // Whether an earlier call has the same key-value head.
  bool continues_a_group() const { return heads_.queries.begin % heads_.group() != 0; }

  // This call's tokens and heads of the queries, the keys or the values.
  at::Tensor own_part(const at::Tensor& all) const {
    const Range heads = all.size(1) == heads_.all_queries ? heads_.queries : heads_.key_values();
    return all.narrow(0, tokens_.begin, tokens_.size()).narrow(1, heads.begin, heads.size());
  }

 private:
  at::Tensor own_heads(const at::Tensor& all) const {
    return all.narrow(0, heads_.queries.begin, heads_.queries.size());
  }

  // A batch's padding follows each sequence, where no query looks, and its gradient is zero.
  at::Tensor operand(const at::Tensor& all) const {
    at::Tensor own = padded(own_part(all));
    if (places_.defined())
      own =
          own.new_zeros({batch_ * longest_, own.size(1), own.size(2)}).index_copy_(0, places_, own);
    return flash_ ? own : own.unflatten(0, {batch_, -1});
  }

  // A kernel's result as [tokens, heads, head_size], without any padding.
  at::Tensor by_token(const at::Tensor& result, int64_t head_size) const {
    const at::Tensor rows = result.flatten(0, -3).narrow(2, 0, head_size);
    return places_.defined() ? rows.index_select(0, places_) : rows;
  }

  Tensors operands(const at::Tensor& qkv, int64_t heads) const {
    Tensors parts = Heads::of(qkv, heads).parts;
    for (at::Tensor& part : parts) {
      part = operand(part);
      // The memory-efficient kernel cannot share a key-value head.
      if (!flash_ && part.size(2) != parts[0].size(2))
        part = part.repeat_interleave(parts[0].size(2) / part.size(2), 2);
    }
    return parts;
  }

  bool flash_;
  std::optional<CudnnCall> cudnn_;  // if set, it does the work
  Range tokens_;
  int64_t longest_;
  std::optional<at::Tensor> starts_;  // sequence offsets, unless they form a batch
  int64_t batch_ = 1;
  at::Tensor places_;  // each token's row in a batch that has padding
  CallHeads heads_;
  double scale_;
  double dropout_;
  std::optional<int64_t> keys_before_;
  std::optional<int64_t> keys_after_;
  at::Tensor log_sum_exps_;
  at::Tensor seed_;    // dropout's seed
  at::Tensor offset_;  // dropout's offset in its random stream
};

std::vector<Call> calls_for(RaggedAttention kernel, const at::Tensor& qkv, int64_t heads,
                            const SequenceLayout& sequences, const AttentionScores& scores,
                            double dropout, const CudnnLengths& cudnn) {
  const int64_t kv_heads = (qkv.size(1) - heads) / 2;
  const int64_t at_once = heads_in_a_call(qkv.size(0), heads, kv_heads);
  const int64_t group = heads / kv_heads;
  std::vector<Call> calls;
  const Form form = form_of(kernel, dropout > 0);
  const std::vector<Run> runs = runs_of(sequences.query_lengths(), form, cudnn);
  const Tensors indices = indices_on(qkv.device(), runs, form, sequences);
  for (size_t i = 0; i < runs.size(); ++i) {
    for (Range own; own.end < heads;) {
      const int64_t limit = at_once < group ? round_up(own.end + 1, group) : heads;
      own = {own.end, std::min(own.end + at_once, limit)};
      calls.emplace_back(form, runs[i], indices[i], CallHeads{own, heads, kv_heads}, scores,
                         dropout);
    }
  }
  return calls;
}

// Runs each call, and joins their results into tensors for all tokens and heads. Result i has the
// shape of `like[i]`. The first is of the query heads, and any others of the key-value heads.
Tensors joined(auto& calls, const Tensors& like, const auto& run) {
  if (calls.size() == 1) return run(calls[0]);
  Tensors all;
  if (calls[0].has_all_heads()) {
    std::vector<Tensors> pieces(like.size());
    for (auto& call : calls) {
      const Tensors own = run(call);
      for (size_t i = 0; i < like.size(); ++i) pieces[i].push_back(own[i]);
    }
    for (Tensors& of_result : pieces) all.push_back(at::cat(std::exchange(of_result, {})));
    return all;
  }
  for (const at::Tensor& model : like) all.push_back(model.new_empty(model.sizes()));
  for (auto& call : calls) {
    const Tensors own = run(call);
    for (size_t i = 0; i < like.size(); ++i) {
      const at::Tensor part = call.own_part(all[i]);
      i > 0 && call.continues_a_group() ? part.add_(own[i]) : part.copy_(own[i]);
    }
  }
  return all;
}

}  // namespace

bool can_compute(RaggedAttention kernel, int64_t longest, const AttentionScores& scores) {
  if (kernel == RaggedAttention::kNone || scores.softcap > 0) return false;
  return kernel == RaggedAttention::kFlash || longest <= scores.window;
}

bool fits_one_flash_call(int64_t tokens, int64_t sequences, int64_t head_size) {
  return padded_size(head_size) == head_size && tokens <= kTokensWithAllHeads &&
         tokens + sequences * kTileRows <= most_workspace_rows(tokens);
}

// The memory-efficient kernel numbers a call's scores in 32 bits (pytorch#188015).
bool can_drop(RaggedAttention kernel, const Heads& heads, int64_t longest) {
  return kernel == RaggedAttention::kFlash ||
         heads.packed.size(0) * heads.count() * longest <= INT32_MAX;
}

at::Tensor ragged_attention(RaggedAttention kernel, const Heads& heads,
                            const SequenceLayout& sequences, const AttentionScores& scores,
                            const Dropout& dropout, const CudnnLengths& cudnn) {
  const at::Tensor qkv = heads.packed;
  return record(heads.operands(), [&]() -> Recorded {
    std::optional<BorrowedGenerator> generator;
    if (dropout) {
      generator.emplace(qkv.device(),
                        KeyedRandom(dropout.key).with(dropout.batch_key).bits(dropout.first));
    }
    std::vector<Call> calls =
        calls_for(kernel, qkv, heads.count(), sequences, scores, dropout.rate, cudnn);
    at::Tensor out = joined(calls, {heads.parts[0]}, [&](Call& call) -> Tensors {
      return {call.forward(qkv, heads.count())};
    })[0];
    // A view would keep its padding alive until backward.
    if (!out.is_contiguous() || out.nbytes() < out.storage().nbytes())
      out = out.clone(at::MemoryFormat::Contiguous);
    const at::Tensor sinks = heads.sinks;
    for (const Call& call : calls) {
      if (sinks.defined()) call.apply_own_sinks(sinks, out);
    }
    return {{out.flatten(1)}, [=, kept_out = out.detach()](const Tensors& gradients) -> Tensors {
              const at::Tensor d_out = gradients[0].reshape_as(kept_out);
              Tensors d_in =
                  joined(calls, Heads::of(qkv, kept_out.size(1)).parts,
                         [&](const Call& call) { return call.backward(qkv, kept_out, d_out); });
              if (!sinks.defined()) return d_in;
              d_in.push_back(sinks.new_zeros(sinks.sizes(), at::kFloat));
              for (const Call& call : calls) call.add_gradient(d_in.back(), sinks, kept_out, d_out);
              return d_in;
            }};
  })[0];
}

// The kernels give the keys' and values' gradients once for each query head, and one of them wants
// the keys and values repeated too. A call on some of the heads copies its part of the output and
// its gradient.
int64_t ragged_attention_workspace(const AttentionShape& shape, int64_t element_bytes) {
  const auto& [tokens, heads, kv_heads, head_size, has_sinks] = shape;
  // The size of the largest call, as an equivalent number of tokens with all their heads.
  const int64_t at_once = std::min(tokens, std::max(kTokensWithAllHeads, ceil_div(tokens, heads)));
  const int64_t copies = (kv_heads < heads ? 5 : 3) + (at_once < tokens ? 2 : 0);
  return copies * at_once * heads * head_size * element_bytes +
         most_workspace_rows(at_once) * heads * round_up(head_size, 64) * int64_t{sizeof(float)};
}

}  // namespace zerotrain
