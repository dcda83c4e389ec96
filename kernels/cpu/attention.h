// Causal attention on a CPU. A task is one key-value head of one sequence. It packs the keys and
// values once, and takes the queries that share them a block at a time, so scores exist for only
// one block and never above the diagonal's tiles.
#pragma once

#include "kernels/cpu/tile.h"

namespace zerotrain::ZEROTRAIN_ISA {

constexpr int64_t kQueryBlock = 64;
static_assert(kQueryBlock % kTileColumns == 0);

// A weight that is about to be rounded to bf16 needs only four digits.
template <int Depth>
Floats softmax_weight(Floats exponent) {
#ifdef __AVX512BF16__
  if constexpr (Depth == 2) {
    const Floats power = exponent * 1.44269504F;
    const Floats f =
        _mm512_maskz_reduce_ps(0xFFFF, power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(
        0xFFFF, 0.99992522F + f * (0.69583356F + f * (0.22606716F + f * 0.07802452F)), power);
  }
#endif
  return exp(exponent);
}

// One head's rows for some consecutive tokens. Everything outside them reads as zero.
struct HeadRows {
  Array array;
  int64_t stride;
  int64_t rows;
  int64_t columns;

  HeadRows from(int64_t row) const {
    return {advance(array, row * stride), stride, rows - row, columns};
  }

  Floats read(int64_t row, int64_t column) const {
    if (row >= rows || column >= columns) return Floats{};
    const int64_t at = row * stride + column;
    return column + kLanes <= columns ? load(array, at) : load(array, at, columns - column);
  }

  void write(int64_t row, const float* values, float scale = 1) const {
    for_each_vector(0, row < rows ? columns : 0, [&](int64_t i, int64_t n) {
      store(array, row * stride + i, scale * *reinterpret_cast<const Floats*>(values + i), n);
    });
  }
};

// Whole blocks that hold all the keys that a block of queries sees.
struct Keys {
  int64_t begin;
  int64_t end;
};

template <int Depth>
class AttentionTask {
 public:
  AttentionTask(const AttentionForward& op, int64_t sequence, int64_t kv_head)
      : op_(op),
        kv_head_(kv_head),
        group_(op.heads / op.kv_heads),
        start_(op.starts[sequence]),
        length_(op.starts[sequence + 1] - start_),
        tokens_(padded(length_, kQueryBlock)),
        features_(padded(op.head_size, kTileColumns)) {
    pack_transposed(keys_transposed_, in_qkv(op.qkv, key_head()));
  }

  void forward() const {
    const Matrix values(tokens_ / Depth, features_);
    pack_rows_down(values, in_qkv(op_.qkv, value_head()), tokens_);
    for_each_query_block([&](int64_t head, int64_t first, Keys visible) {
      float inverse_sums[kQueryBlock];
      for (int64_t row = 0; row < kQueryBlock; ++row)
        inverse_sums[row] = exponentiate(head, row, first + row, visible);
      multiply<Depth>(block_result_, Left::rows_of(weights_), values, over_keys(visible));
      const HeadRows out = in_out(op_.out, head);
      for (int64_t row = 0; row < kQueryBlock; ++row)
        out.write(first + row, block_result_[row], inverse_sums[row]);
    });
  }

  void backward(Array d_out, Array d_qkv) const {
    const Matrix keys(tokens_ / Depth, features_);
    const Matrix values_transposed(features_ / Depth, tokens_);
    pack_rows_down(keys, in_qkv(op_.qkv, key_head()), tokens_);
    pack_transposed(values_transposed, in_qkv(op_.qkv, value_head()));
    const Gradients g{
        {kQueryBlock, tokens_}, {kQueryBlock / Depth, tokens_}, {kQueryBlock / Depth, tokens_}};
    const Matrix d_keys_transposed(features_, tokens_);
    const Matrix d_values_transposed(features_, tokens_);

    for_each_query_block([&](int64_t head, int64_t first, Keys visible) {
      const HeadRows d_mixed = in_out(d_out, head).from(first);
      pack_rows_across(block_, d_mixed);
      multiply<Depth>(g.d_weights, Left::rows_of(block_), values_transposed,
                      over_features(visible));
      for (int64_t row = 0; row < kQueryBlock; row += Depth)
        through_softmax(g, d_mixed, head, first, row, visible);

      const ProductSize over_queries{features_, visible.end, kQueryBlock / Depth, visible.begin};
      pack_rows_down(block_, d_mixed, kQueryBlock);
      multiply<Depth>(d_values_transposed, Left::columns_of(block_), g.weights_down, over_queries,
                      /*accumulate=*/true);
      pack_rows_down(block_, in_qkv(op_.qkv, head).from(first), kQueryBlock);
      multiply<Depth>(d_keys_transposed, Left::columns_of(block_), g.d_scores_down, over_queries,
                      /*accumulate=*/true);
      multiply<Depth>(block_result_, Left::rows_of(weights_), keys, over_keys(visible));
      for (int64_t row = 0; row < kQueryBlock; ++row)
        in_qkv(d_qkv, head).write(first + row, block_result_[row]);
    });
    write_transposed(in_qkv(d_qkv, key_head()), d_keys_transposed);
    write_transposed(in_qkv(d_qkv, value_head()), d_values_transposed);
  }

 private:
  // For one block of queries. "Down" means packed for a sum over the queries.
  struct Gradients {
    Matrix d_weights;
    Matrix weights_down;
    Matrix d_scores_down;
  };

  int64_t key_head() const { return op_.heads + kv_head_; }
  int64_t value_head() const { return key_head() + op_.kv_heads; }
  float& log_sum(int64_t token, int64_t head) const {
    return op_.log_sums[(start_ + token) * op_.heads + head];
  }

  ProductSize over_features(Keys keys) const {
    return {kQueryBlock, keys.end, features_ / Depth, keys.begin};
  }
  ProductSize over_keys(Keys keys) const {
    return {kQueryBlock, features_, keys.end / Depth, 0, keys.begin / Depth};
  }

  HeadRows rows_of(Array array, int64_t heads, int64_t head) const {
    return {advance(array, (start_ * heads + head) * op_.head_size), heads * op_.head_size, length_,
            op_.head_size};
  }
  HeadRows in_qkv(Array array, int64_t head) const {
    return rows_of(array, op_.heads + 2 * op_.kv_heads, head);
  }
  HeadRows in_out(Array array, int64_t head) const { return rows_of(array, op_.heads, head); }

  void pack_rows_across(const Matrix& target, HeadRows source) const {
    for (int64_t row = 0; row < kQueryBlock; ++row) {
      for (int64_t i = 0; i < features_; i += kLanes)
        pack_across<Depth>(target, row, i, source.read(row, i));
    }
  }

  void pack_rows_down(const Matrix& target, HeadRows source, int64_t rows) const {
    for (int64_t row = 0; row < rows; row += Depth) {
      for (int64_t i = 0; i < features_; i += kLanes) {
        Floats together[Depth];
        for (int d = 0; d < Depth; ++d) together[d] = source.read(row + d, i);
        target.vector(row / Depth, i) = pack_down<Depth>(together);
      }
    }
  }

  void pack_transposed(const Matrix& target, HeadRows source) const {
    for (int64_t first = 0; first < length_; first += kQueryBlock) {
      pack_rows_across(block_, source.from(first));
      for (int64_t unit = 0; unit < features_ / Depth; ++unit) {
        for (int64_t row = 0; row < kQueryBlock; ++row)
          target[unit][first + row] = block_[row][unit];
      }
    }
  }

  void write_transposed(HeadRows target, const Matrix& source) const {
    for (int64_t first = 0; first < length_; first += kQueryBlock) {
      for (int64_t i = 0; i < op_.head_size; ++i) {
        for (int64_t row = 0; row < kQueryBlock; ++row)
          block_result_[row][i] = source[i][first + row];
      }
      for (int64_t row = 0; row < kQueryBlock; ++row) target.write(first + row, block_result_[row]);
    }
  }

  // Computes each block's scores against the `visible` keys, and then calls `body`.
  template <class Body>
  void for_each_query_block(Body body) const {
    for (int64_t head = kv_head_ * group_; head < (kv_head_ + 1) * group_; ++head) {
      for (int64_t first = 0; first < length_; first += kQueryBlock) {
        const int64_t earliest = larger<int64_t>(first + 1 - op_.scores.window, 0);
        const Keys visible{earliest / kQueryBlock * kQueryBlock, first + kQueryBlock};
        pack_rows_across(block_, in_qkv(op_.qkv, head).from(first));
        multiply<Depth>(scores_, Left::rows_of(block_), keys_transposed_, over_features(visible));
        if (op_.scores.cap > 0) cap_scores(visible);
        body(head, first, visible);
      }
    }
  }

  // They stay unscaled.
  void cap_scores(Keys visible) const {
    const float cap = op_.scores.cap / op_.scores.scale;
    for (int64_t row = 0; row < kQueryBlock; ++row) {
      for (int64_t key = visible.begin; key < visible.end; key += kLanes) {
        Floats& scores = scores_.vector(row, key);
        scores = cap - 2 * cap / (exp(scores * (2 / cap)) + 1.0F);
      }
    }
  }

  // The derivative of a score by its product.
  Floats slopes(int64_t row, int64_t key) const {
    if (op_.scores.cap == 0) return splat(op_.scores.scale);
    const Floats tanh = scores_.vector(row, key) * (op_.scores.scale / op_.scores.cap);
    return (1.0F - tanh * tanh) * op_.scores.scale;
  }

  // Scaled, and minus infinity for keys after the token or before its window.
  Floats masked_scores(int64_t row, int64_t token, int64_t key) const {
    const Floats scores =
        first_lanes(scores_.vector(row, key) * op_.scores.scale, token + 1 - key, -kInfinity);
    if (token - key < op_.scores.window) return scores;
    return lane_numbers() > static_cast<uint32_t>(token - key - op_.scores.window)
               ? scores
               : splat(-kInfinity);
  }

  // Fills a row of `weights_` with its softmax times a factor, and returns one over that factor.
  float exponentiate(int64_t head, int64_t row, int64_t token, Keys visible) const {
    if (token >= length_) return 0;
    Floats most = splat(-kInfinity);
    for (int64_t key = visible.begin; key <= token; key += kLanes)
      most = larger(masked_scores(row, token, key), most);
    const float shift = max_of_lanes(most);
    Floats sums{};
    for (int64_t key = visible.begin; key < visible.end; key += kLanes) {
      const Floats weight = softmax_weight<Depth>(masked_scores(row, token, key) - shift);
      sums += weight;
      pack_across<Depth>(weights_, row, key, weight);
    }
    const float sum = sum_of_lanes(sums);
    log_sum(token, head) = shift + __builtin_logf(sum);
    return 1 / sum;
  }

  // For Depth rows: from the weights' gradient to the scores', which goes into `weights_` as well.
  void through_softmax(const Gradients& g, HeadRows d_mixed, int64_t head, int64_t first,
                       int64_t row, Keys visible) const {
    const HeadRows mixed = in_out(op_.out, head).from(first);
    float shift[Depth];
    float mean_gradient[Depth];
    for (int d = 0; d < Depth; ++d) {
      shift[d] = row + d < mixed.rows ? log_sum(first + row + d, head) : kInfinity;
      Floats dot{};
      for (int64_t i = 0; i < features_; i += kLanes)
        dot += mixed.read(row + d, i) * d_mixed.read(row + d, i);
      mean_gradient[d] = sum_of_lanes(dot);
    }
    for (int64_t key = visible.begin; key < visible.end; key += kLanes) {
      Floats weights[Depth];
      Floats d_scores[Depth];
      for (int d = 0; d < Depth; ++d) {
        weights[d] = softmax_weight<Depth>(masked_scores(row + d, first + row + d, key) - shift[d]);
        d_scores[d] = weights[d] * (g.d_weights.vector(row + d, key) - mean_gradient[d]) *
                      slopes(row + d, key);
        pack_across<Depth>(weights_, row + d, key, d_scores[d]);
      }
      g.weights_down.vector(row / Depth, key) = pack_down<Depth>(weights);
      g.d_scores_down.vector(row / Depth, key) = pack_down<Depth>(d_scores);
    }
  }

  const AttentionForward op_;
  int64_t kv_head_;
  int64_t group_;
  int64_t start_;
  int64_t length_;
  int64_t tokens_;    // the length, padded to whole blocks
  int64_t features_;  // the head size, padded to whole tiles
  Matrix keys_transposed_{features_ / Depth, tokens_};
  Matrix block_{kQueryBlock, features_};
  Matrix block_result_{kQueryBlock, features_};
  Matrix scores_{kQueryBlock, tokens_};
  Matrix weights_{kQueryBlock, tokens_ / Depth};
};

template <class Run>
void for_each_attention_task(const AttentionForward& op, Run run) {
#pragma omp parallel for schedule(dynamic) collapse(2)
  for (int64_t sequence = 0; sequence < op.sequences; ++sequence) {
    for (int64_t kv_head = 0; kv_head < op.kv_heads; ++kv_head) {
#ifdef __AVX512BF16__
      if (op.qkv.dtype == DType::kBf16) {
        run(AttentionTask<2>(op, sequence, kv_head));
        continue;
      }
#endif
      run(AttentionTask<1>(op, sequence, kv_head));
    }
  }
}

inline void attention_forward(const AttentionForward& op) {
  for_each_attention_task(op, [](const auto& task) { task.forward(); });
}

inline void attention_backward(const AttentionBackward& op) {
  for_each_attention_task(op.forward, [&](const auto& task) { task.backward(op.d_out, op.d_qkv); });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
