// A rule is computed in fp32, a chunk of tokens at a time. All chunks first work out how they
// change the state S, in a few batched matmuls. Only passing S from chunk to chunk is sequential,
// with one matmul for each chunk.
#include "kernels/recurrent/unfused.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/recurrent/ops.h"

namespace zerotrain {
namespace {

// Backward recomputes a segment of this many tokens at a time, so that only each segment's first S
// is kept. On a CPU a segment stays in cache, and on a GPU it is large enough to keep the GPU busy.
int64_t segment_tokens(bool gpu) { return gpu ? 2048 : 256; }

// Inverts matrices that are taken to have ones on the diagonal, and zeros above it.
at::Tensor inverse_of_triangles(const Kernels& kernels, const at::Tensor& triangles) {
  return record({triangles}, [&]() -> Recorded {
    const int64_t size = triangles.size(-1);
    const at::Tensor out = triangles.new_empty(triangles.sizes());
    kernels.invert_triangles(
        {out.numel() / (size * size), size, array_of(triangles.contiguous()), array_of(out)});
    return {{out}, [transposed = out.detach().mT()](const Tensors& gradients) -> Tensors {
              return {transposed.matmul(gradients[0]).matmul(transposed).tril_(-1).neg_()};
            }};
  })[0];
}

// Returns S before each chunk and after the last, where a chunk turns S into `factors` S + `terms`.
at::Tensor scan_states(const at::Tensor& first, const at::Tensor& factors,
                       const at::Tensor& terms) {
  const int64_t chunks = factors.size(0);
  return record({first, factors, terms}, [&]() -> Recorded {
    const at::Tensor states = at::cat({first.unsqueeze(0), terms});
    for (int64_t i = 0; i < chunks; ++i) states[i + 1].baddbmm_(factors[i], states[i]);
    return {{states}, [=, kept = states.detach()](const Tensors& gradients) -> Tensors {
              const at::Tensor sums = gradients[0].clone(at::MemoryFormat::Contiguous);
              for (int64_t i = chunks; i-- > 0;) sums[i].baddbmm_(factors[i].mT(), sums[i + 1]);
              const at::Tensor after = sums.slice(0, 1);
              return {sums[0].clone(), after.matmul(kept.slice(0, 0, chunks).mT()), after};
            }};
  })[0];
}

at::Tensor of_unit_length(const at::Tensor& rows, double scale = 1) {
  return rows * ((rows * rows).sum(-1, /*keepdim=*/true).add_(kDeltaLengthEpsilon).rsqrt() * scale);
}

// Divides the tokens into chunks. The last chunk is padded with tokens that change nothing.
class Chunks {
 public:
  Chunks(int64_t tokens, int64_t key_heads)
      : tokens_(tokens), size_(std::min<int64_t>(tokens, kChunkTokens)), key_heads_(key_heads) {}

  int64_t size() const { return size_; }

  // Converts [tokens, heads * head_size] to fp32 [chunks, key heads, heads per key head, chunk
  // size, head_size].
  at::Tensor of(const at::Tensor& rows, int64_t head_size) const {
    return (missing() == 0 ? rows : at::constant_pad_nd(rows, {0, 0, 0, missing()}))
        .view({count(), size_, key_heads_, -1, head_size})
        .permute({0, 2, 3, 1, 4})
        .to(at::kFloat, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
  }

  // The padding goes on with the last sequence.
  at::Tensor of_positions(const at::Tensor& positions) const {
    const at::Tensor further = at::arange(1, 1 + missing(), positions.options());
    return at::cat({positions, positions[-1] + further}).view({count(), 1, 1, size_, 1});
  }

  at::Tensor as_rows(const at::Tensor& chunks, at::ScalarType type) const {
    return chunks.permute({0, 3, 1, 2, 4})
        .to(type, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous)
        .view({count() * size_, -1})
        .slice(0, 0, tokens_);
  }

 private:
  int64_t count() const { return ceil_div(tokens_, size_); }
  int64_t missing() const { return count() * size_ - tokens_; }

  int64_t tokens_;
  int64_t size_;
  int64_t key_heads_;
};

// The fraction of earlier contributions that has not decayed, at each token of a chunk.
struct Decays {
  Decays(const Chunks& chunks, const RecurrentInputs& inputs) {
    const at::Tensor sums = chunks.of(inputs.log_decays, 1).squeeze(-1).cumsum(-1).unsqueeze(-1);
    const at::Tensor positions = chunks.of_positions(inputs.positions);
    const at::Tensor place = at::arange(chunks.size(), positions.options()).unsqueeze(1);
    const at::Tensor distance = place - place.t();
    of_tokens =
        (sums - sums.mT()).masked_fill_(distance.lt(0) | distance.gt(positions), -INFINITY).exp();
    of_state = sums.exp() * positions.gt(place);
  }

  at::Tensor of_tokens;  // [..., size, size]: for what each earlier token wrote
  at::Tensor of_state;   // [..., size, 1]: for S before the chunk
};

// Returns the segment's output and its last state.
Tensors run_delta_segment(const Kernels& kernels, const RecurrentHeads& heads,
                          const RecurrentInputs& inputs, const at::Tensor& state) {
  const Chunks chunks(inputs.qkv.size(0), heads.key_heads);
  const Tensors qkv = inputs.qkv.split_with_sizes(
      {heads.key_channels(), heads.key_channels(), heads.value_channels()}, 1);
  const at::Tensor queries =
      of_unit_length(chunks.of(qkv[0], heads.key_size), 1 / std::sqrt(heads.key_size));
  const at::Tensor keys = of_unit_length(chunks.of(qkv[1], heads.key_size));
  const at::Tensor strengths = chunks.of(inputs.strengths, 1).sigmoid();
  const Decays decays(chunks, inputs);

  // Each token writes `written - erased S`, where S is the state before its chunk.
  const at::Tensor solver =
      inverse_of_triangles(kernels, keys.matmul(keys.mT()) * decays.of_tokens * strengths) *
      strengths.mT();
  const at::Tensor written = solver.matmul(chunks.of(qkv[2], heads.value_size));
  const at::Tensor erased =
      (solver * decays.of_state.mT())
          .flatten(2, 3)
          .matmul(keys.squeeze(2))
          .view({keys.size(0), heads.key_heads, -1, chunks.size(), heads.key_size});

  const at::Tensor keys_at_the_end = (keys * decays.of_tokens.slice(-2, -1).mT()).mT();
  const at::Tensor factors =
      decays.of_state.slice(-2, -1) * at::eye(heads.key_size, keys.options()) -
      keys_at_the_end.matmul(erased);
  const Tensors states =
      scan_states(state, factors.flatten(1, 2), keys_at_the_end.matmul(written).flatten(1, 2))
          .split_with_sizes({keys.size(0), 1});

  const at::Tensor scores = queries.matmul(keys.mT()) * decays.of_tokens;
  const at::Tensor out = (queries * decays.of_state - scores.matmul(erased))
                             .matmul(states[0].unflatten(1, {heads.key_heads, -1})) +
                         scores.matmul(written);
  return {chunks.as_rows(out, inputs.qkv.scalar_type()), states[1].squeeze(0).clone()};
}

Tensors run_mamba_segment(const RecurrentHeads& heads, const RecurrentInputs& inputs,
                          at::Tensor state) {
  const Chunks chunks(inputs.qkv.size(0), heads.key_heads);
  const Tensors qkv = inputs.qkv.split_with_sizes(
      {heads.key_channels(), heads.key_channels(), heads.value_channels()}, 1);
  const at::Tensor queries = chunks.of(qkv[0], heads.key_size);
  const at::Tensor keys = chunks.of(qkv[1], heads.key_size);
  const at::Tensor values = chunks.of(qkv[2], heads.value_size);
  const at::Tensor written = values * chunks.of(inputs.strengths, 1);
  const Decays decays(chunks, inputs);

  const Tensors terms = keys.mT().matmul(written * decays.of_tokens.slice(-2, -1).mT()).unbind();
  const Tensors factors = decays.of_state.slice(-2, -1).unbind();
  state = state.unflatten(0, {heads.key_heads, -1});
  Tensors states;
  for (size_t i = 0; i < terms.size(); ++i)
    states.push_back(std::exchange(state, terms[i].addcmul(factors[i], state)));

  const at::Tensor out = queries.matmul(at::stack(states)) * decays.of_state +
                         (queries.matmul(keys.mT()) * decays.of_tokens).matmul(written) +
                         values * inputs.skips.view({heads.key_heads, -1, 1, 1});
  return {chunks.as_rows(out, inputs.qkv.scalar_type()), state.flatten(0, 1).clone()};
}

}  // namespace

at::Tensor recur_unfused(const Kernels& kernels, const RecurrentHeads& heads,
                         const RecurrentInputs& inputs, const at::Tensor& state) {
  at::Tensor carried =
      state.defined()
          ? state
          : inputs.log_decays.new_zeros({heads.value_heads, heads.key_size, heads.value_size});
  const int64_t tokens = segment_tokens(!carried.is_cpu());
  const Tensors log_decays = inputs.log_decays.split(tokens);
  const Tensors strengths = inputs.strengths.split(tokens);
  const Tensors positions = inputs.positions.split(tokens);
  Tensors segments = inputs.qkv.split(tokens);
  for (size_t i = 0; i < segments.size(); ++i) {
    Tensors operands = {segments[i], log_decays[i], strengths[i], carried};
    if (inputs.skips.defined()) operands.push_back(inputs.skips);
    const Tensors results =
        recomputed(operands, [kernels, heads, own_positions = positions[i]](const Tensors& own) {
          return heads.rule == RecurrentRule::kDelta
                     ? run_delta_segment(kernels, heads, {own[0], own[1], own[2], own_positions},
                                         own[3])
                     : run_mamba_segment(heads, {own[0], own[1], own[2], own_positions, own[4]},
                                         own[3]);
        });
    std::tie(segments[i], carried) = std::tie(results[0], results[1]);
  }
  if (state.defined()) state.copy_(carried);
  return segments.size() == 1 ? segments[0] : at::cat(segments);
}

RecurrenceMemory unfused_recurrence_memory(const RecurrentHeads& heads, int64_t tokens, bool gpu) {
  const auto& [key_heads, value_heads, key_size, value_size, rule] = heads;
  const int64_t of_a_head = rule == RecurrentRule::kDelta
                                ? 7 * kChunkTokens + 5 * key_size + 4 * value_size +
                                      2 * key_size * (key_size + value_size) / kChunkTokens
                                : 4 * kChunkTokens + 3 * key_size + 7 * value_size +
                                      4 * key_size * value_size / kChunkTokens;
  const int64_t of_a_token =
      value_heads * of_a_head + key_heads * (4 * key_size + 2 * kChunkTokens);
  return {
      .saved = ceil_div(tokens, segment_tokens(gpu)) * heads.state_bytes(),
      .workspace = std::min(round_up(tokens, kChunkTokens), segment_tokens(gpu)) * of_a_token * 4};
}

}  // namespace zerotrain
