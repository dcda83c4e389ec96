// CPU kernels for generation.
#pragma once

#include <omp.h>

#include "kernels/cpu/noise.h"
#include "kernels/cpu/softmax_block.h"
#include "kernels/cpu/tile.h"
#include "kernels/decoding/ops.h"
#include "kernels/recurrent/ops.h"

namespace zerotrain::ZEROTRAIN_ISA {

// One head of one token. It takes kLanes keys at a time, which lie in one page.
template <DType Type>
class PagedHead {
 public:
  void begin(const PagedAttention& op, int64_t token, int64_t head) {
    const int64_t sharing = op.heads / op.kv_heads;
    op_ = &op;
    out_ = advance(op.out, (token * op.heads + head) * op.head_size);
    column_ = head / sharing * op.head_size;
    first_prefetched_ = head % sharing;
    const Array query =
        advance(op.queries.array, token * op.queries.token_stride + head * op.head_size);
    for_each_vector(0, op.head_size, [&](int64_t i, int64_t n) {
      query_[i / kLanes] = load(query, i, n) * op.scores.scale;
      sums_[i / kLanes] = Floats{};
    });
    const bool has_sink = op.sinks.data != nullptr;
    most_ = has_sink ? load(op.sinks, head, 1)[0] : -kInfinity;
    total_ = Floats{};
    total_[0] = has_sink ? 1 : 0;
  }

  // The heads that share keys each prefetch some of them.
  void prefetch(int64_t row) const {
    const Array keys = keys_from(row);
    for (int64_t half = first_prefetched_; half < 2 * kLanes; half += op_->heads / op_->kv_heads) {
      for (int64_t i = 0; i < op_->head_size; i += 64 / size_of(Type))
        __builtin_prefetch(advance(keys, half * (row_size() / 2) + i).data);
    }
  }

  // Only the keys from `first` up to `end` are seen. The others' rows may hold anything.
  [[gnu::flatten]] void add_keys(int64_t row, int64_t first, int64_t end) {
    const Array keys = keys_from(row);
    const int64_t stride = row_size();
    Floats products[kLanes] = {};
    for_each_vector(0, op_->head_size, [&](int64_t i, int64_t n) {
#pragma GCC unroll 16
      for (int key = 0; key < kLanes; ++key)
        products[key] += query_[i / kLanes] * load(keys, key * stride + i, n);
    });
    transpose(products);
    Floats scores{};
    for (const Floats& part : products) scores += part;
    if (op_->scores.softcap > 0) scores = soft_capped(scores, op_->scores.softcap);
    scores = lane_numbers() < static_cast<uint32_t>(first) ? splat(-kInfinity)
                                                           : first_lanes(scores, end, -kInfinity);

    const float before = most_;
    most_ = larger(before, max_of_lanes(scores));
    const Floats kept = exp(splat(before - most_));
    const Floats weights = exp(scores - most_);
    total_ = total_ * kept + weights;
    const Array values = advance(keys, stride / 2);
    for_each_vector(0, op_->head_size, [&](int64_t i, int64_t n) {
      Floats sum{};
      for (int64_t key = first; key < end; ++key)
        sum += weights[key] * load(values, key * stride + i, n);
      sums_[i / kLanes] = sums_[i / kLanes] * kept + sum;
    });
  }

  void finish() const {
    const float inverse = 1 / sum_of_lanes(total_);
    for_each_vector(0, op_->head_size,
                    [&](int64_t i, int64_t n) { store(out_, i, sums_[i / kLanes] * inverse, n); });
  }

 private:
  int64_t row_size() const { return 2 * op_->kv_heads * op_->head_size; }
  Array keys_from(int64_t row) const {
    return advance({op_->cache.data, Type}, row * row_size() + column_);
  }

  const PagedAttention* op_;
  Array out_;
  int64_t column_;
  int64_t first_prefetched_;
  float most_;
  Floats total_;
  Floats query_[kWidestPagedHead / kLanes];
  Floats sums_[kWidestPagedHead / kLanes];
};

constexpr int64_t kMostHeadsTogether = 16;

// The heads go through a token's pages together, which leaves time for the next keys to arrive.
template <DType Type>
void attend_to_pages(const PagedAttention& op, int64_t token, int64_t first_head, int64_t count) {
  const auto row_of = [&](int64_t of_token, int64_t key) {
    const int64_t page = op.pages[op.first_pages[of_token] + key / kPageTokens];
    return page * kPageTokens + key % kPageTokens / kLanes * kLanes;
  };
  const auto first_key_of = [&](int64_t of_token) {
    return larger<int64_t>(op.positions[of_token] + 1 - op.scores.window, 0);
  };
  PagedHead<Type> heads[kMostHeadsTogether];
  for (int64_t h = 0; h < count; ++h) heads[h].begin(op, token, first_head + h);
  const int64_t begin = first_key_of(token);
  const int64_t end = op.positions[token] + 1;
  const int64_t next_token = smaller(token + 1, op.tokens - 1);
  for (int64_t key = begin - begin % kLanes; key < end; key += kLanes) {
    const int64_t row = row_of(token, key);
    const int64_t next_row = key + kLanes < end ? row_of(token, key + kLanes)
                                                : row_of(next_token, first_key_of(next_token));
    for (int64_t h = 0; h < count; ++h) {
      heads[h].prefetch(next_row);
      heads[h].add_keys(row, larger<int64_t>(begin - key, 0), smaller(end - key, kLanes));
    }
  }
  for (int64_t h = 0; h < count; ++h) heads[h].finish();
}

// With few tokens, the threads divide each one's heads.
inline void paged_attention(const PagedAttention& op) {
  constexpr int64_t kTokensInARun = 4;
  const bool has_many = op.tokens >= 2 * kTokensInARun * omp_get_max_threads();
  const int64_t together =
      smaller(has_many ? op.heads : op.heads / op.kv_heads, kMostHeadsTogether);
  const int64_t run = has_many ? kTokensInARun : 1;
#pragma omp parallel for schedule(dynamic, run) collapse(2) if (op.tokens * op.kv_heads > 1)
  for (int64_t head = 0; head < op.heads; head += together) {
    for (int64_t token = 0; token < op.tokens; ++token) {
      const int64_t count = smaller(together, op.heads - head);
      if (op.cache.dtype == DType::kFp32) attend_to_pages<DType::kFp32>(op, token, head, count);
      if (op.cache.dtype == DType::kBf16) attend_to_pages<DType::kBf16>(op, token, head, count);
      if (op.cache.dtype == DType::kFp16) attend_to_pages<DType::kFp16>(op, token, head, count);
    }
  }
}

// The result comes from the old state and from what is written, so the state is read only twice.
inline void recurrent_step(const RecurrentStep& op) {
  const int64_t state_size = op.key_size * op.value_size;
  const int64_t key_channels = op.key_heads * op.key_size;
  const bool is_delta = op.skips == nullptr;
  parallel_rows(op.sequences * op.value_heads, state_size, [&](int64_t item) {
    const int64_t sequence = item / op.value_heads;
    const int64_t head = item % op.value_heads;
    const Array qkv =
        advance(op.qkv, sequence * (2 * key_channels + op.value_heads * op.value_size));
    const Array given_query = advance(qkv, head / (op.value_heads / op.key_heads) * op.key_size);
    const OwnedMatrix rows(2, op.key_size);  // the query and the key
    for (int row = 0; row < 2; ++row) {
      Floats squares{};
      for_each_vector(0, op.key_size, [&](int64_t i, int64_t n) {
        rows.vector(row, i) = load(given_query, row * key_channels + i, n);
        squares += rows.vector(row, i) * rows.vector(row, i);
      });
      if (!is_delta) continue;
      const float squared_scale = (sum_of_lanes(squares) + kDeltaLengthEpsilon) *
                                  static_cast<float>(row == 0 ? op.key_size : 1);
      for (int64_t i = 0; i < op.key_size; i += kLanes)
        rows.vector(row, i) /= __builtin_sqrtf(squared_scale);
    }
    const float* query = rows[0];
    const float* key = rows[1];
    float overlap = 0;
    for (int64_t k = 0; k < op.key_size; ++k) overlap += query[k] * key[k];
    const float decay = __builtin_expf(op.log_decays[item]);
    const float strength =
        is_delta ? 1 / (1 + __builtin_expf(-op.strengths[item])) : op.strengths[item];
    const float skip = is_delta ? 0 : op.skips[head];

    const Array state{
        advance(op.states, (op.slots[sequence] * op.value_heads + head) * state_size).data};
    const Array value = advance(qkv, 2 * key_channels + head * op.value_size);
    for_each_vector(0, op.value_size, [&](int64_t i, int64_t n) {
      Floats of_query{};
      Floats of_key{};
      for (int64_t k = 0; k < op.key_size; ++k) {
        const Floats row = load(state, k * op.value_size + i, n);
        of_query += query[k] * row;
        of_key += key[k] * row;
      }
      const Floats given = load(value, i, n);
      const Floats written = strength * (is_delta ? given - decay * of_key : given);
      store(op.out, item * op.value_size + i, decay * of_query + overlap * written + skip * given,
            n);
      for (int64_t k = 0; k < op.key_size; ++k) {
        const int64_t at = k * op.value_size + i;
        store(state, at, decay * load(state, at, n) + key[k] * written, n);
      }
    });
  });
}

class TokenRace {
 public:
  TokenRace(const SampleTokens& op, int64_t row)
      : op_(op),
        scores_{advance(op.scores, row * op.columns).data},
        key_(static_cast<uint64_t>(op.keys[row])),
        floor_(op.floors != nullptr ? op.floors[row] : -kInfinity) {
    Floats most = splat(-kInfinity);
    for_each_vector(0, op.columns, [&](int64_t i, int64_t n) {
      most = larger(first_lanes(load(scores_, i, n), n, -kInfinity), most);
    });
    best_ = max_of_lanes(most);
  }

  // If top-p leaves the winner out, it leaves out all that are no likelier, so the rest race again.
  int64_t run() const {
    int64_t winner = winner_above(0);
    if (op_.top_p >= 1) return winner;
    const float allowed = op_.top_p * weight_above(0);
    for (;;) {
      const float weight = weights_at(winner, 1)[0];
      if (!(weight_above(weight) >= allowed && weight < 1 && weight > 0)) return winner;
      winner = winner_above(weight);
    }
  }

 private:
  Floats weights_at(int64_t i, int64_t n) const {
    const Floats scores = load(scores_, i, n);
    if (!any_lane(scores >= floor_)) return Floats{};
    return first_lanes(scores >= floor_ ? exp((scores - best_) / op_.temperature) : Floats{}, n, 0);
  }

  float weight_above(float least) const {
    Floats sum{};
    for_each_vector(0, op_.columns, [&](int64_t i, int64_t n) {
      const Floats weights = weights_at(i, n);
      sum += weights > least ? weights : Floats{};
    });
    return sum_of_lanes(sum);
  }

  // A time is at least its uniform number, so few tokens need their logarithm.
  int64_t winner_above(float least) const {
    int64_t winner = 0;
    float speed = 0;
    for_each_vector(0, op_.columns, [&](int64_t i, int64_t n) {
      Floats weights = weights_at(i, n);
      weights = weights > least && weights >= op_.min_p ? weights : Floats{};
      if (!any_lane(weights > 0)) return;
      const Words tokens = static_cast<uint32_t>(i) + lane_numbers();
      const Words bits = scramble(scramble(tokens ^ static_cast<uint32_t>(key_)) ^
                                  static_cast<uint32_t>(key_ >> 32));
      const Floats uniform =
          smaller((to_floats(bits >> 1) + 0.5F) * kUniformStep, splat(kMostUniform));
      if (!any_lane(weights > speed * uniform)) return;
      for (int lane = 0; lane < kLanes; ++lane) {
        const float own = weights[lane] / -__builtin_log1pf(-uniform[lane]);
        if (own > speed) winner = i + lane;
        speed = larger(own, speed);
      }
    });
    return winner;
  }

  const SampleTokens op_;
  Array scores_;
  uint64_t key_;
  float floor_;
  float best_ = 0;
};

inline void sample_tokens(const SampleTokens& op) {
  parallel_rows(op.rows, op.columns,
                [&](int64_t row) { op.tokens[row] = TokenRace(op, row).run(); });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
