// CPU kernels that apply QK-norm and RoPE to attention's heads.
#pragma once

#include "kernels/cpu/norm.h"

namespace zerotrain::ZEROTRAIN_ISA {

// One head of one token.
struct Head {
  Head(const HeadPreparation& preparation, int64_t of_token, int64_t number)
      : op(preparation),
        token(of_token),
        first((token * (op.heads + 2 * op.kv_heads) + number) * op.head_size),
        is_query(number < op.heads),
        is_value(number >= op.heads + op.kv_heads),
        in_part(is_query ? number : (number - op.heads) % op.kv_heads) {
    if (!is_value) weight = is_query ? op.query_weight : op.key_weight;
  }

  StandardRow standardized() const {
    return {{.columns = op.head_size, .epsilon = op.epsilon}, advance(op.x, first)};
  }

  // Calls visit(index, count, values) for all that read(index, count) gives, rotated by RoPE.
  template <class Read, class Visit>
  void for_each_rotated(float direction, Read read, Visit visit) const {
    const int64_t pairs = is_value ? 0 : op.frequencies;
    for_each_vector(0, pairs, [&](int64_t i, int64_t n) {
      const Floats cos = load(op.cosines, token * pairs + i, n);
      const Floats sin = load(op.sines, token * pairs + i, n) * direction;
      const Floats low = read(i, n);
      const Floats high = read(pairs + i, n);
      visit(i, n, low * cos - high * sin);
      visit(pairs + i, n, high * cos + low * sin);
    });
    for_each_vector(2 * pairs, op.head_size,
                    [&](int64_t i, int64_t n) { visit(i, n, read(i, n)); });
  }

  HeadPreparation op;
  int64_t token;
  int64_t first;  // the index of its first element
  bool is_query;
  bool is_value;
  int64_t in_part;  // its number among the queries, the keys or the values
  Array weight;
};

inline auto reader_of(Array row) {
  return [row](int64_t i, int64_t n) { return load(row, i, n); };
}

inline auto writer_of(Array row) {
  return [row](int64_t i, int64_t n, Floats values) { store(row, i, values, n); };
}

inline void head_forward(const Head& head, Array out) {
  if (head.weight.data == nullptr)
    return head.for_each_rotated(1, reader_of(advance(head.op.x, head.first)), writer_of(out));
  const StandardRow unit = head.standardized();
  head.for_each_rotated(
      1, [&](int64_t i, int64_t n) { return unit(i, n) * load(head.weight, i, n); },
      writer_of(out));
}

inline void heads_forward(const HeadsForward& forward) {
  const HeadPreparation& op = forward.heads;
  const int64_t count = op.heads + (forward.out.data == op.x.data ? 1 : 2) * op.kv_heads;
  parallel_rows(op.tokens, count * op.head_size, [&](int64_t token) {
    for (int64_t number = 0; number < count; ++number) {
      const Head head(op, token, number);
      head_forward(head, advance(forward.out, head.first));
    }
  });
}

inline void head_backward(const HeadsBackward& backward, const Head& head) {
  const HeadPreparation& op = head.op;
  SpacedHeads part = head.is_query ? backward.d_queries : backward.d_keys;
  if (head.is_value) part = backward.d_values;
  const auto d_rotated =
      reader_of(advance(part.array, head.token * part.token_stride + head.in_part * op.head_size));
  const Array d_x = advance(backward.d_x, head.first);
  if (head.weight.data == nullptr) return head.for_each_rotated(-1, d_rotated, writer_of(d_x));

  const StandardRow unit = head.standardized();
  Floats sum{};
  head.for_each_rotated(-1, d_rotated, [&](int64_t i, int64_t n, Floats d_out) {
    sum += d_out * load(head.weight, i, n) * unit(i, n);
  });
  const float along_unit = sum_of_lanes(sum) / static_cast<float>(op.head_size);
  const Array slices =
      head.is_query ? backward.d_query_weight_slices : backward.d_key_weight_slices;
  const int64_t row =
      head.token / backward.slice_tokens * (head.is_query ? op.heads : op.kv_heads) + head.in_part;
  const bool starts_slice = head.token % backward.slice_tokens == 0;
  head.for_each_rotated(-1, d_rotated, [&](int64_t i, int64_t n, Floats d_out) {
    const Floats u = unit(i, n);
    store(d_x, i, (d_out * load(head.weight, i, n) - u * along_unit) * unit.factor, n);
    add_to_slice(slices, row * op.head_size + i, d_out * u, n, starts_slice);
  });
}

inline void heads_backward(const HeadsBackward& backward) {
  const HeadPreparation& op = backward.heads;
  const int64_t count = op.heads + 2 * op.kv_heads;
  const int64_t step = backward.slice_tokens;
  parallel_rows((op.tokens + step - 1) / step, step * count * op.head_size, [&](int64_t slice) {
    for (int64_t token = slice * step; token < smaller((slice + 1) * step, op.tokens); ++token) {
      for (int64_t number = 0; number < count; ++number)
        head_backward(backward, {op, token, number});
    }
  });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
