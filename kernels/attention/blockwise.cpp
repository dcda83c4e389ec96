#include "kernels/attention/blockwise.h"

#include <ATen/ops/bmm.h>
#include <ATen/ops/tensor.h>

#include <numeric>

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/attention/ops.h"
#include "kernels/attention/padded_rows.h"
#include "kernels/attention/sinks.h"
#include "kernels/autograd.h"
#include "kernels/matmul.h"

namespace zerotrain {
namespace {

// A larger block computes more scores that the causal mask hides, and a smaller one is bound by
// launches.
constexpr int64_t kMostQueriesInABlock = 512;
constexpr int64_t kMostScoresInABlock = int64_t{1} << 25;
// cuBLAS's fast kernels need the rows of scores to start on 16-byte boundaries.
constexpr int64_t kKeyAlignment = 8;

// The most keys that a block has, if a query sees at most `reach` of them.
int64_t most_keys_in_a_block(int64_t tokens, int64_t reach) {
  return round_up(std::min(tokens, std::min(tokens, reach) + kMostQueriesInABlock), kKeyAlignment);
}

int64_t queries_in_a_block(int64_t keys, int64_t heads) {
  return std::clamp(kMostScoresInABlock / (keys * heads * kKeyAlignment) * kKeyAlignment,
                    kKeyAlignment, kMostQueriesInABlock);
}

// Both ranges count tokens. The last block's keys may reach past the last token.
struct QueryBlock {
  Range queries;
  Range keys;
};

std::vector<QueryBlock> query_blocks_of(const SequenceLayout& sequences, int64_t heads,
                                        int64_t window) {
  const std::vector<int64_t>& starts = sequences.query_offsets;
  const int64_t tokens = starts.back();
  const int64_t reach = std::min(std::ranges::max(sequences.query_lengths()), window);
  const int64_t step = queries_in_a_block(most_keys_in_a_block(tokens, reach), heads);
  std::vector<QueryBlock> blocks;
  for (int64_t first = 0; first < tokens; first += step) {
    const int64_t end = std::min(first + step, tokens);
    const int64_t first_key =
        std::max(*std::prev(std::ranges::upper_bound(starts, first)), first + 1 - reach);
    blocks.push_back(
        {{first, end}, {first_key / kKeyAlignment * kKeyAlignment, round_up(end, kKeyAlignment)}});
  }
  return blocks;
}

at::Tensor token_positions_on(at::Device device, const SequenceLayout& sequences) {
  return sequences.upload_once(SequenceLayout::Upload::kPositions, [&] {
    const std::vector<int64_t>& starts = sequences.query_offsets;
    std::vector<int32_t> positions(starts.back());
    for (int64_t i = 0; i < sequences.count(); ++i)
      std::iota(positions.begin() + starts[i], positions.begin() + starts[i + 1], 0);
    return sent_to(device, at::tensor(at::ArrayRef(positions)));
  });
}

// Only a GPU's matmul can output fp32 from 16 bits, so a CPU computes in fp32 throughout.
at::Tensor as_matmul_operand(const at::Tensor& tensor) {
  return tensor.is_cpu() ? tensor.to(at::kFloat) : tensor;
}

// Scores are in fp32, as in the fused kernels, because bf16 would move a score of 40 by up to an
// eighth.
at::Tensor fp32_bmm(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == at::kFloat ? a.bmm(b) : at::bmm(a, b, at::kFloat);
}

// Views [tokens, heads, head_size] as [kv_heads, tokens, heads / kv_heads, head_size]. The heads
// that share keys go into a matmul as more queries, so no key is repeated.
at::Tensor by_kv_head(const at::Tensor& heads, int64_t kv_heads) {
  return heads.unflatten(1, {kv_heads, -1}).transpose(0, 1);
}

// Some tokens of a contiguous tensor in the layout of `by_kv_head`, as a batch of matrices.
at::Tensor matrices_of(const at::Tensor& grouped, Range tokens) {
  return grouped.slice(1, tokens.begin, tokens.end).flatten(1, 2);
}

// `keys_and_values` are each [keys, kv_heads, head_size].
void attend_block(const Kernels& kernels, AttentionWeights op, const at::Tensor& queries,
                  const Tensors& keys_and_values, const at::Tensor& out) {
  const at::Tensor dots = fp32_bmm(queries, keys_and_values[0].permute({1, 2, 0}));
  const at::Tensor weights = queries.new_empty(dots.sizes());
  op.dots = array_of(dots);
  op.weights = array_of(weights);
  kernels.attention_weights(op);
  write_matmul(out, weights, keys_and_values[1].transpose(0, 1));
}

// One call of blockwise attention, and what its backward needs beside the output.
class BlockwiseCall {
 public:
  BlockwiseCall(const Kernels& kernels, const Heads& heads, const SequenceLayout& sequences,
                const AttentionScores& scores, Dropout dropout)
      : kernels_(kernels),
        qkv_(heads.packed),
        heads_(heads.count()),
        kv_heads_(heads.parts[1].size(1)),
        scores_(scores),
        dropout_(std::move(dropout)),
        blocks_(query_blocks_of(sequences, heads_, scores.window)),
        positions_(token_positions_on(qkv_.device(), sequences)),
        log_sum_exps_(qkv_.new_empty({qkv_.size(0), heads_}, at::kFloat)) {}

  const at::Tensor& log_sum_exps() const { return log_sum_exps_; }

  // Returns [tokens, heads, head_size].
  at::Tensor forward() const {
    const at::Tensor qkv = as_matmul_operand(qkv_);
    const at::Tensor queries = by_kv_head(qkv.slice(1, 0, heads_), kv_heads_).contiguous();
    const at::Tensor mixed = queries.new_empty(queries.sizes());
    for (const QueryBlock& block : blocks_) {
      attend_block(kernels_, operation(block), matrices_of(queries, block.queries),
                   keys_and_values(qkv, block).chunk(2, 1), matrices_of(mixed, block.queries));
    }
    at::Tensor out = qkv_.new_empty({qkv.size(0), heads_, qkv.size(2)});
    by_kv_head(out, kv_heads_).copy_(mixed);
    return out;
  }

  // The queries pair with the keys as the output's gradient does with the values. So each pair of
  // matmuls is one, with twice the batch.
  Tensors backward(const at::Tensor& out, const at::Tensor& d_out) const {
    const at::Tensor qkv = as_matmul_operand(qkv_);
    const int64_t tokens = qkv.size(0);
    const int64_t size = qkv.size(2);
    const at::Tensor queries_and_d_out =
        qkv.new_empty({2 * kv_heads_, tokens, heads_ / kv_heads_, size});
    const Tensors halves = queries_and_d_out.chunk(2);
    halves[0].copy_(by_kv_head(qkv.slice(1, 0, heads_), kv_heads_));
    halves[1].copy_(by_kv_head(d_out, kv_heads_));
    const at::Tensor sums =
        qkv.new_zeros({2 * kv_heads_, blocks_.back().keys.end, size}, at::kFloat);

    for (const QueryBlock& block : blocks_) {
      const at::Tensor left = matrices_of(queries_and_d_out, block.queries);
      const at::Tensor right = keys_and_values(qkv, block).transpose(0, 1);
      const at::Tensor d_scores_and_weights =
          weights_backward(block, fp32_bmm(left, right.mT()), qkv.scalar_type(), out, d_out);
      sums.slice(1, block.keys.begin, block.keys.end)
          .add_(fp32_bmm(d_scores_and_weights.mT(), left));
      // The block's queries have been used, so their gradient takes their place.
      write_matmul(left.slice(0, 0, kv_heads_), d_scores_and_weights.slice(0, 0, kv_heads_),
                   right.slice(0, 0, kv_heads_), scores_.scale);
    }

    Tensors d_in = Heads::of(qkv_.new_empty(qkv_.sizes()), heads_).parts;
    const Tensors sums_by_token = sums.slice(1, 0, tokens).transpose(0, 1).chunk(2, 1);
    by_kv_head(d_in[0], kv_heads_).copy_(halves[0]);
    d_in[1].copy_(sums_by_token[0].mul_(scores_.scale));
    d_in[2].copy_(sums_by_token[1]);
    return d_in;
  }

 private:
  // Returns [keys, 2 * kv_heads, head_size].
  at::Tensor keys_and_values(const at::Tensor& qkv, const QueryBlock& block) const {
    return padded_rows(qkv.slice(1, heads_), block.keys.begin, block.keys.size());
  }

  AttentionWeights operation(const QueryBlock& block) const {
    const int64_t first = block.queries.begin;
    DropoutMask mask = dropout_.mask();
    if (dropout_) mask.row_keys += first;
    return {.queries = block.queries.size(),
            .keys = block.keys.size(),
            .heads = heads_,
            .kv_heads = kv_heads_,
            .own_key = first - block.keys.begin,
            .positions = positions_.data_ptr<int32_t>() + first,
            .scores = scores_,
            .dropout = mask,
            .log_sum_exps = log_sum_exps_.data_ptr<float>() + first * heads_};
  }

  at::Tensor weights_backward(const QueryBlock& block, const at::Tensor& dots_and_d_weights,
                              at::ScalarType type, const at::Tensor& out,
                              const at::Tensor& d_out) const {
    at::Tensor d_scores_and_weights = out.new_empty(dots_and_d_weights.sizes(), type);
    const Tensors given = dots_and_d_weights.chunk(2);
    const Tensors results = d_scores_and_weights.chunk(2);
    AttentionWeights op = operation(block);
    op.dots = array_of(given[0]);
    op.weights = array_of(results[1]);
    kernels_.attention_weights_backward(
        {op, out.size(2), array_of(out.slice(0, block.queries.begin)),
         array_of(d_out.slice(0, block.queries.begin)), array_of(given[1]), array_of(results[0])});
    return d_scores_and_weights;
  }

  Kernels kernels_;
  at::Tensor qkv_;
  int64_t heads_;
  int64_t kv_heads_;
  AttentionScores scores_;
  Dropout dropout_;
  std::vector<QueryBlock> blocks_;
  at::Tensor positions_;
  at::Tensor log_sum_exps_;
};

}  // namespace

at::Tensor blockwise_attention(const Kernels& kernels, const Heads& heads,
                               const SequenceLayout& sequences, const AttentionScores& scores,
                               const Dropout& dropout) {
  return record(heads.operands(), [&]() -> Recorded {
    const BlockwiseCall call(kernels, heads, sequences, scores, dropout);
    const at::Tensor out = call.forward();
    const at::Tensor sinks = heads.sinks;
    if (sinks.defined()) apply_sinks(out, call.log_sum_exps(), sinks);
    return {{out.flatten(1)}, [=, kept_out = out.detach()](const Tensors& gradients) -> Tensors {
              const at::Tensor d_out = gradients[0].contiguous().view_as(kept_out);
              Tensors d_in = call.backward(kept_out, d_out);
              if (sinks.defined())
                d_in.push_back(gradient_of_sinks(kept_out, d_out, call.log_sum_exps(), sinks));
              return d_in;
            }};
  })[0];
}

// For all tokens, backward copies the queries and the output's gradient, and sums the gradients of
// the keys and values in fp32. A block has its terms of those sums and its padded keys and values,
// and for each score two values in fp32 and two in the model's precision.
int64_t blockwise_attention_workspace(const AttentionShape& shape, int64_t element_bytes,
                                      int64_t window) {
  constexpr int64_t kFp32Bytes = sizeof(float);
  const int64_t keys = most_keys_in_a_block(shape.tokens, window);
  const int64_t scores = std::clamp(kMostScoresInABlock, kKeyAlignment * keys * shape.heads,
                                    kMostQueriesInABlock * keys * shape.heads);
  const int64_t of_tokens =
      shape.tokens * shape.head_size * (shape.heads * element_bytes + shape.kv_heads * kFp32Bytes);
  const int64_t of_block =
      (keys * shape.kv_heads * shape.head_size + scores) * (kFp32Bytes + element_bytes);
  return 2 * (of_tokens + of_block);
}

}  // namespace zerotrain
