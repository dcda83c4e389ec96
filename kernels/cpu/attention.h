// Causal attention on a CPU. A task is one key-value head of one sequence. It packs the keys and
// values once, and meets the queries that share them block by block, never above the diagonal.
// Whatever belongs to a block's queries is held transposed, a column for each.
#pragma once

#include "kernels/cpu/head_rows.h"
#include "kernels/cpu/softmax_block.h"

namespace zerotrain::ZEROTRAIN_ISA {

template <int Depth>
class AttentionTask {
 public:
  AttentionTask(const AttentionForward& op, int64_t sequence, int64_t kv_head)
      : op_(op),
        kv_head_(kv_head),
        start_(op.starts[sequence]),
        length_(op.starts[sequence + 1] - start_),
        key_start_(op.key_starts[sequence]),
        key_count_(op.key_starts[sequence + 1] - key_start_),
        tokens_(padded(key_count_, kTileRows)),
        padded_head_size_(padded(op.head_size, kTileColumns)) {
    pack_rows_across<Depth>(keys_, keys_in(op.qkv, op.gathered), tokens_);
  }

  void forward() const {
    const OwnedMatrix values_down(tokens_ / Depth, padded_head_size_);
    pack_rows_down<Depth>(values_down, values_in(op_.qkv, op_.gathered), tokens_);

    for_each_query_block([&](int64_t head, int64_t first) {
      RunningSoftmax softmax;
      for_each_key_block(head, first, [&](int64_t key, ScoreBlock block) {
        softmax.weigh<Depth>(block, result_, padded_head_size_);
        add_to_result(values_down.from(key / Depth), block.scores, block.keys);
      });
      softmax.normalize(result_, padded_head_size_);
      write_result(in_out(op_.out, head).from(first));
      for (int64_t query = 0; query < smaller(kBlock, length_ - first); ++query)
        log_sum_exp_of(first + query, head) = softmax.log_sum_exp_of(query);
    });
  }

  void backward(Array d_out, Array d_qkv, Array d_gathered) const {
    const OwnedMatrix keys_down(tokens_ / Depth, padded_head_size_);
    const OwnedMatrix values(tokens_, padded_head_size_ / Depth);
    pack_rows_down<Depth>(keys_down, keys_in(op_.qkv, op_.gathered), tokens_);
    pack_rows_across<Depth>(values, values_in(op_.qkv, op_.gathered), tokens_);
    const OwnedMatrix d_keys(tokens_, padded_head_size_);
    const OwnedMatrix d_values(tokens_, padded_head_size_);

    const OwnedMatrix queries_down(kBlock / Depth, padded_head_size_);
    const OwnedMatrix d_mixed(padded_head_size_ / Depth, kBlock);
    const OwnedMatrix d_mixed_down(kBlock / Depth, padded_head_size_);
    const OwnedMatrix gradients(kBlock, kBlock);
    // Floats are packed the same way across as down.
    const Matrix gradients_down = Depth == 1 ? gradients : staging_;

    for_each_query_block([&](int64_t head, int64_t first) {
      const HeadRows d_rows = in_out(d_out, head).from(first);
      pack_rows_down<Depth>(queries_down, in_qkv(op_.qkv, head).from(first), kBlock);
      pack_transposed(d_mixed, d_rows);
      pack_rows_down<Depth>(d_mixed_down, d_rows, kBlock);
      const SoftmaxSummary summary = summarize(head, first, d_rows);

      for_each_key_block(head, first, [&](int64_t key, ScoreBlock block) {
        multiply<Depth>(gradients, Left::rows_of(values.from(key)), d_mixed,
                        {block.keys, kBlock, padded_head_size_ / Depth});
        through_softmax<Depth>(block, summary, gradients, gradients_down);
        const MatmulSize over_queries{block.keys, padded_head_size_, kBlock / Depth};
        multiply<Depth>(d_values.from(key), Left::rows_of(block.scores), d_mixed_down, over_queries,
                        /*accumulate=*/true);
        multiply<Depth>(d_keys.from(key), Left::rows_of(gradients), queries_down, over_queries,
                        /*accumulate=*/true);
        add_to_result(keys_down.from(key / Depth), gradients_down, block.keys);
      });
      write_result(in_qkv(d_qkv, head).from(first));
    });
    write_rows(keys_in(d_qkv, d_gathered), d_keys, key_count_);
    write_rows(values_in(d_qkv, d_gathered), d_values, key_count_);
  }

 private:
  float& log_sum_exp_of(int64_t token, int64_t head) const {
    return op_.log_sum_exps[(start_ + token) * op_.heads + head];
  }

  HeadRows rows_of(Array array, int64_t heads, int64_t head) const {
    return {advance(array, (start_ * heads + head) * op_.head_size), heads * op_.head_size, length_,
            op_.head_size};
  }
  HeadRows in_qkv(Array array, int64_t head) const {
    return rows_of(array, op_.heads + 2 * op_.kv_heads, head);
  }
  HeadRows in_out(Array array, int64_t head) const { return rows_of(array, op_.heads, head); }

  HeadRows keys_in(Array qkv, Array gathered, int64_t first_head = 0) const {
    const int64_t head = first_head + kv_head_;
    if (gathered.data == nullptr) return in_qkv(qkv, op_.heads + head);
    const int64_t stride = 2 * op_.kv_heads * op_.head_size;
    return {advance(gathered, key_start_ * stride + head * op_.head_size), stride, key_count_,
            op_.head_size};
  }
  HeadRows values_in(Array qkv, Array gathered) const {
    return keys_in(qkv, gathered, op_.kv_heads);
  }

  void pack_transposed(Matrix target, HeadRows source) const {
    pack_rows_across<Depth>(staging_, source, kBlock);
    transpose(target, staging_, kBlock, padded_head_size_ / Depth);
  }

  // Adds `rows`, weighted for each query. The rows and the weights are both packed down.
  void add_to_result(Matrix rows, Matrix weights, int64_t keys) const {
    multiply<Depth>(result_, Left::columns_of(rows), weights,
                    {padded_head_size_, kBlock, keys / Depth},
                    /*accumulate=*/true);
  }

  void write_result(HeadRows target) const {
    transpose(staging_, result_, padded_head_size_, kBlock);
    write_rows(target, staging_, kBlock);
  }

  // Calls body(head, first token), with `queries_` packed and `result_` zeroed.
  template <class Body>
  void for_each_query_block(Body body) const {
    const int64_t group = op_.heads / op_.kv_heads;
    for (int64_t head = kv_head_ * group; head < (kv_head_ + 1) * group; ++head) {
      for (int64_t first = 0; first < length_; first += kBlock) {
        pack_transposed(queries_, in_qkv(op_.qkv, head).from(first));
        std::memset(result_.data, 0, padded_head_size_ * result_.stride * sizeof(float));
        body(head, first);
      }
    }
  }

  QueryDropout dropout_of(int64_t head, int64_t first) const {
    const DropoutMask& mask = op_.dropout;
    QueryDropout dropout{mask, {}};
    if (mask.row_keys == nullptr) return dropout;
    for (int64_t query = 0; query < smaller(kBlock, length_ - first); ++query) {
      dropout.rows[query / kLanes][query % kLanes] = static_cast<uint32_t>(
          mask.row_keys[start_ + first + query] + (mask.first + head) * kKeyStepOfAHead);
    }
    for (Words& rows : dropout.rows) rows = scramble(rows ^ mask.key);
    return dropout;
  }

  // Calls body(first key, scores) for the blocks of keys that the queries from `first` see.
  template <class Body>
  void for_each_key_block(int64_t head, int64_t first, Body body) const {
    const QueryDropout dropout = dropout_of(head, first);
    const int64_t own_key = first + key_count_ - length_;
    const int64_t earliest = larger<int64_t>(own_key + 1 - op_.scores.window, 0);
    const int64_t end = smaller(own_key + kBlock, key_count_);
    for (int64_t key = earliest / kBlock * kBlock; key < end; key += kBlock) {
      const ScoreBlock block{scores_, smaller(kBlock, tokens_ - key), op_.scores, key,
                             op_.dropout.row_keys != nullptr ? &dropout : nullptr};
      multiply<Depth>(scores_, Left::rows_of(keys_.from(key)), queries_,
                      {block.keys, kBlock, padded_head_size_ / Depth});
      softcap_scores(block);
      hide_unseen(block, own_key - key);
      body(key, block);
    }
  }

  // A query past the end gets weights of zero.
  SoftmaxSummary summarize(int64_t head, int64_t first, HeadRows d_mixed) const {
    SoftmaxSummary summary{};
    for (int64_t query = 0; query < kBlock; ++query) {
      summary.log_sum_exps[query / kLanes][query % kLanes] =
          first + query < length_ ? log_sum_exp_of(first + query, head) : kInfinity;
    }
    const HeadRows mixed = in_out(op_.out, head).from(first);
    for (int64_t v = 0; v < kBlockVectors; ++v)
      summary.mean_gradients[v] = dot_products(mixed.from(v * kLanes), d_mixed.from(v * kLanes));
    return summary;
  }

  const AttentionForward op_;
  int64_t kv_head_;
  int64_t start_;
  int64_t length_;
  int64_t key_start_;
  int64_t key_count_;
  int64_t tokens_;            // the keys, padded to whole tiles
  int64_t padded_head_size_;  // the head size, padded to whole tiles
  OwnedMatrix keys_{tokens_, padded_head_size_ / Depth};
  OwnedMatrix queries_{padded_head_size_ / Depth, kBlock};
  OwnedMatrix scores_{kBlock, kBlock};
  OwnedMatrix result_{padded_head_size_, kBlock};
  OwnedMatrix staging_{kBlock, larger(padded_head_size_, kBlock)};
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
  for_each_attention_task(
      op.forward, [&](const auto& task) { task.backward(op.d_out, op.d_qkv, op.d_gathered); });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
