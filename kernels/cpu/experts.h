// CPU kernels for MoE, which take tokens to their experts and back.
#pragma once

#include "kernels/cpu/elementwise.h"
#include "kernels/experts/ops.h"

namespace zerotrain::ZEROTRAIN_ISA {

// One token's logits.
class RouterLogits {
 public:
  RouterLogits(const Routing& op, int64_t token) : experts_(op.experts) {
    const Array row = advance(op.logits, token * op.experts);
    for_each_vector(0, experts_,
                    [&](int64_t i, int64_t n) { store({values_}, i, load(row, i, n)); });
  }

  float operator[](int64_t expert) const { return values_[expert]; }

  // The best of the experts that rank after `last`, or of all experts if `last` is -1. NaN ranks
  // first.
  int64_t best_after(int64_t last) const {
    int64_t best = -1;
    for (int64_t expert = 0; expert < experts_; ++expert) {
      if ((last < 0 || ranks_before(last, expert)) && (best < 0 || rank(expert) > rank(best)))
        best = expert;
    }
    return best;
  }

  float sum_of_exponentials(float shift) const {
    Floats sum{};
    for_each_vector(0, experts_, [&](int64_t i, int64_t n) {
      sum += first_lanes(exponentials(i, shift), n, 0);
    });
    return sum_of_lanes(sum);
  }

  Floats exponentials(int64_t first, float shift) const {
    return exp(load({const_cast<float*>(values_)}, first) - shift);
  }

 private:
  float rank(int64_t expert) const { return smaller(values_[expert], kInfinity); }
  bool ranks_before(int64_t a, int64_t b) const {
    return rank(a) > rank(b) || (rank(a) == rank(b) && a < b);
  }

  int64_t experts_;
  float values_[kMostExperts];
};

inline void route(const Routing& op) {
  parallel_rows(op.tokens, op.experts * op.top_k, [&](int64_t token) {
    const RouterLogits logits(op, token);
    int64_t* ids = op.ids + token * op.top_k;
    float* weights = op.weights + token * op.top_k;
    float sum = 0;
    for (int64_t j = 0; j < op.top_k; ++j) {
      ids[j] = logits.best_after(j == 0 ? -1 : ids[j - 1]);
      sum += weights[j] = __builtin_expf(logits[ids[j]] - logits[ids[0]]);
    }
    if (!op.renormalizes) sum = logits.sum_of_exponentials(logits[ids[0]]);
    for (int64_t j = 0; j < op.top_k; ++j) weights[j] /= sum;
  });
}

inline void route_backward(const RoutingBackward& backward) {
  const Routing& op = backward.forward;
  parallel_rows(op.tokens, op.experts, [&](int64_t token) {
    const RouterLogits logits(op, token);
    const int64_t first = token * op.top_k;
    float mean = 0;
    for (int64_t c = first; c < first + op.top_k; ++c)
      mean += op.weights[c] * backward.d_weights[c];
    const Array d_logits = advance(backward.d_logits, token * op.experts);
    // The first weight is one over the softmax's sum.
    const float factor = op.renormalizes ? 0 : -mean * op.weights[first];
    for_each_vector(0, op.experts, [&](int64_t i, int64_t n) {
      store(d_logits, i, logits.exponentials(i, logits[op.ids[first]]) * factor, n);
    });
    for (int64_t c = first; c < first + op.top_k; ++c)
      store(d_logits, op.ids[c], splat(op.weights[c] * (backward.d_weights[c] - mean)), 1);
  });
}

inline void sort_routed_tokens(const SortRoutedTokens& op) {
  const auto expert_of = [&](int64_t routed_token) {
    const int64_t expert = op.ids[routed_token] - op.first_expert;
    return expert >= 0 && expert < op.experts ? expert : kElsewhere;
  };
  std::memset(op.ends, 0, op.experts * sizeof *op.ends);
  for (int64_t routed_token = 0; routed_token < op.routed_tokens; ++routed_token) {
    if (const int64_t expert = expert_of(routed_token); expert != kElsewhere) ++op.ends[expert];
  }
  int32_t start = 0;
  for (int64_t expert = 0; expert < op.experts; ++expert) {
    const int32_t count = op.ends[expert];
    static_cast<float*>(op.counts.data)[expert] = static_cast<float>(count);
    op.ends[expert] = start;
    start += count;
  }
  for (int64_t routed_token = 0; routed_token < op.routed_tokens; ++routed_token) {
    const int64_t expert = expert_of(routed_token);
    op.places[routed_token] = expert == kElsewhere ? kElsewhere : op.ends[expert]++;
    if (expert != kElsewhere) op.order[op.places[routed_token]] = routed_token;
  }
}

inline void find_ranks(const FindRanks& op) {
  auto* counts = static_cast<float*>(op.counts.data);
  for (int64_t segment = 0; segment < op.segments; ++segment) {
    const Share tokens(op.tokens, op.segments, segment);
    for (int64_t rank = 0; rank < op.ranks; ++rank) {
      const Share held(op.experts, op.ranks, rank);
      int64_t sent = 0;
      int64_t routed = 0;
      for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        const int64_t before = routed;
        for (int64_t c = token * op.top_k; c < (token + 1) * op.top_k; ++c)
          routed += op.ids[c] >= held.begin && op.ids[c] < held.end ? 1 : 0;
        op.destinations[token * op.ranks + rank] = routed > before ? rank : kElsewhere;
        sent += routed > before ? 1 : 0;
      }
      *counts++ = static_cast<float>(sent);
      *counts++ = static_cast<float>(routed);
    }
  }
}

inline void spread_rows(const SpreadRows& spread) {
  const RoutedRows& op = spread.rows;
  const size_t bytes = op.hidden_size * size_of(op.of_tokens.dtype);
  parallel_rows(op.tokens * op.top_k, op.hidden_size, [&](int64_t routed_token) {
    if (op.places[routed_token] == kElsewhere) return;
    std::memcpy(advance(op.of_routed_tokens, op.places[routed_token] * op.hidden_size).data,
                advance(op.of_tokens, routed_token / op.top_k * op.hidden_size).data, bytes);
  });
}

inline void activate_routed(const ActivateRouted& routed) {
  const ActivationForward& op = routed.activation;
  parallel_rows(op.rows, op.columns, [&](int64_t row) {
    const float weight = routed.weights[routed.order[row]];
    const int64_t first = row * op.columns;
    for_each_vector(
        0, op.columns,
        [op, weight, first, input = op.gated ? 2 * first : first](int64_t i, int64_t n) {
          const ActivationInputs in(op, input + i, n);
          store(op.out, first + i, in.activated(gate_of(in.x, op.function)) * weight, n);
        });
  });
}

inline void activate_routed_backward(const ActivateRoutedBackward& backward) {
  const ActivationForward& op = backward.forward.activation;
  parallel_rows(op.rows, op.columns, [&](int64_t row) {
    const int64_t routed_token = backward.forward.order[row];
    const float weight = backward.forward.weights[routed_token];
    const int64_t first = row * op.columns;
    const int64_t input = op.gated ? 2 * first : first;
    Floats dot{};
    for_each_vector(0, op.columns, [=, &dot, d_x = backward.d_x](int64_t i, int64_t n) {
      const ActivationInputs in(op, input + i, n);
      const Floats d_out = load(op.out, first + i, n);
      const Gate gate = gate_of(in.x, op.function);
      dot += d_out * in.activated(gate);
      store(d_x, input + i, in.d_x(gate, d_out * weight), n);
      if (op.gated) store(d_x, input + op.columns + i, in.d_up(gate, d_out * weight), n);
    });
    backward.d_weights[routed_token] = sum_of_lanes(dot);
  });
}

inline void combine_rows(const CombineRows& combine) {
  const RoutedRows& op = combine.rows;
  parallel_rows(op.tokens, op.hidden_size * op.top_k, [&](int64_t token) {
    const Array out = advance(op.of_tokens, token * op.hidden_size);
    for_each_vector(0, op.hidden_size, [op, token, out, adds = combine.adds](int64_t i, int64_t n) {
      Floats sum{};
      for (int64_t c = token * op.top_k; c < (token + 1) * op.top_k; ++c) {
        if (op.places[c] != kElsewhere)
          sum += load(op.of_routed_tokens, op.places[c] * op.hidden_size + i, n);
      }
      store(out, i, adds ? sum + load(out, i, n) : sum, n);
    });
  });
}

inline void add_expert_terms(const AddExpertTerms& op) {
  parallel_rows(op.experts, op.columns, [&](int64_t expert) {
    const bool is_idle = static_cast<const float*>(op.counts.data)[expert] == 0;
    for_each_vector(
        0, op.columns, [op, is_idle, first = expert * op.columns](int64_t i, int64_t n) {
          const Floats term = is_idle ? Floats{} : load(op.terms, first + i, n);
          store(op.sums, first + i, op.adds ? load(op.sums, first + i, n) + term : term, n);
        });
  });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
