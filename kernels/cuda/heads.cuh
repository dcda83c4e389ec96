// CUDA kernels that apply QK-norm and RoPE to attention's heads. A team of neighbouring threads
// takes a head: at a head size of 128, each thread has one chunk of either half.
#pragma once

#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/specialization.cuh"

namespace zerotrain::cuda {

using HeadTeam = Team<8>;

template <class Visitor>
__host__ __device__ void describe(HeadPreparation& op, Visitor& visit) {
  visit.size(op.head_size);
  visit.size(op.frequencies);
  visit.other(op.cosines);
  visit.other(op.sines);
  visit.other(op.query_weight);
  visit.other(op.key_weight);
  visit.activations(op.x);
}

template <class Visitor>
__host__ __device__ void describe(HeadsForward& op, Visitor& visit) {
  describe(op.heads, visit);
  visit.activations(op.out);
}

template <class Visitor>
__host__ __device__ void describe(SpacedHeads& heads, Visitor& visit) {
  visit.size(heads.token_stride);
  visit.activations(heads.array);
}

template <class Visitor>
__host__ __device__ void describe(HeadsBackward& op, Visitor& visit) {
  describe(op.heads, visit);
  describe(op.d_queries, visit);
  describe(op.d_keys, visit);
  describe(op.d_values, visit);
  visit.activations(op.d_x);
  visit.other(op.d_query_weight_slices);
  visit.other(op.d_key_weight_slices);
}

// One head of one token. Past the last token it is empty, since a warp's teams all sum together.
struct Head {
  __device__ Head(const HeadPreparation& op, int64_t token, int64_t number)
      : first((token * (op.heads + 2 * op.kv_heads) + number) * op.head_size),
        size(token < op.tokens ? op.head_size : 0),
        is_query(number < op.heads),
        is_value(number >= op.heads + op.kv_heads),
        pairs(is_value || size == 0 ? 0 : op.frequencies),
        cosines(advance(op.cosines, token * pairs)),
        sines(advance(op.sines, token * pairs)),
        weight(is_query ? op.query_weight : op.key_weight),
        x(advance(op.x, first)) {
    if (op.query_weight.data == nullptr) return;
    normalized = !is_value && size > 0;
    float squares = 0;
    for (int64_t i = HeadTeam::offset(); normalized && i < size; i += HeadTeam::kSpan) {
      const Chunk values = load(x, i, size);
      for (int k = 0; k < kChunk; ++k) squares += values[k] * values[k];
    }
    factor = rsqrtf(HeadTeam::sum(squares) / static_cast<float>(op.head_size) + op.epsilon);
  }

  __device__ Chunk unit(int64_t i, int64_t end) const { return load(x, i, end) * factor; }

  // Calls visit(index, end, chunk) for this thread's share of what read(index, end) gives, rotated
  // by RoPE.
  template <class Read, class Visit>
  __device__ void for_each_rotated(float direction, Read read, Visit visit) const {
    for (int64_t i = HeadTeam::offset(); i < pairs; i += HeadTeam::kSpan) {
      const Chunk cos = load(cosines, i, pairs);
      const Chunk sin = load(sines, i, pairs) * direction;
      const Chunk low = read(i, pairs);
      const Chunk high = read(pairs + i, 2 * pairs);
      visit(i, pairs, low * cos + high * sin * -1.0F);
      visit(pairs + i, 2 * pairs, high * cos + low * sin);
    }
    for (int64_t i = 2 * pairs + HeadTeam::offset(); i < size; i += HeadTeam::kSpan)
      visit(i, size, read(i, size));
  }

  int64_t first;  // the index of its first element
  int64_t size;
  bool is_query;
  bool is_value;
  int64_t pairs;
  Array cosines;
  Array sines;
  Array weight;
  Array x;
  bool normalized = false;
  float factor = 1;
};

// When the kernel works in place, the value heads stay as they are and need no team.
__host__ __device__ inline int64_t heads_to_write(const HeadsForward& op) {
  return op.heads.heads + (op.out.data == op.heads.x.data ? 1 : 2) * op.heads.kv_heads;
}

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 2, 3))
    heads_forward_kernel(const HeadsForward given) {
  const HeadsForward op = specialized<Promised>(given);
  const int64_t count = heads_to_write(op);
  const int64_t index = HeadTeam::item();
  const Head head(op.heads, index / count, index % count);
  const Array out = advance(op.out, head.first);
  const auto read = [&](int64_t i, int64_t end) {
    return head.normalized ? head.unit(i, end) * load(head.weight, i, end) : load(head.x, i, end);
  };
  head.for_each_rotated(
      1, read, [&](int64_t i, int64_t end, const Chunk& chunk) { store(out, i, end, chunk); });
}

inline void heads_forward(const HeadsForward& op) {
  launch(is_aligned_bf16(op) ? heads_forward_kernel<Format::kAlignedBf16> : heads_forward_kernel<>,
         HeadTeam::blocks_for(op.heads.tokens * heads_to_write(op)), kThreads, op);
}

// `sums` is the team's row of the weight's gradient, if that is wanted.
__device__ inline void head_backward(const HeadPreparation& op, const Head& head, Array d_rotated,
                                     Array d_x, Array sums, bool starts_slice) {
  const auto read = [&](int64_t i, int64_t end) { return load(d_rotated, i, end); };
  float along_unit = 0;
  if (head.normalized) {
    head.for_each_rotated(-1, read, [&](int64_t i, int64_t end, const Chunk& d_out) {
      const Chunk terms = d_out * load(head.weight, i, end) * head.unit(i, end);
      for (int k = 0; k < kChunk; ++k) along_unit += terms[k];
    });
  }
  if (op.query_weight.data != nullptr)
    along_unit = HeadTeam::sum(along_unit) / static_cast<float>(op.head_size);
  head.for_each_rotated(-1, read, [&](int64_t i, int64_t end, const Chunk& d_out) {
    if (!head.normalized) return store(d_x, i, end, d_out);
    const Chunk unit = head.unit(i, end);
    store(d_x, i, end, (d_out * load(head.weight, i, end) + unit * -along_unit) * head.factor);
    if (sums.data != nullptr)
      store(sums, i, end, starts_slice ? d_out * unit : load(sums, i, end) + d_out * unit);
  });
}

// A team takes the same head of each token of a slice.
__device__ inline void slice_backward(const HeadsBackward& backward, int64_t slice,
                                      int64_t number) {
  const HeadPreparation& op = backward.heads;
  const bool is_query = number < op.heads;
  const int64_t in_part = is_query ? number : (number - op.heads) % op.kv_heads;
  SpacedHeads part = is_query ? backward.d_queries : backward.d_keys;
  if (number >= op.heads + op.kv_heads) part = backward.d_values;
  Array sums = is_query ? backward.d_query_weight_slices : backward.d_key_weight_slices;
  if (sums.data != nullptr)
    sums = advance(sums, (slice * (is_query ? op.heads : op.kv_heads) + in_part) * op.head_size);
  for (int64_t turn = 0; turn < backward.slice_tokens; ++turn) {
    const int64_t token = slice * backward.slice_tokens + turn;
    const Head head(op, token, number);
    head_backward(op, head, advance(part.array, token * part.token_stride + in_part * op.head_size),
                  advance(backward.d_x, head.first), sums, turn == 0);
  }
}

__host__ __device__ inline int64_t head_slices(const HeadsBackward& op) {
  return (op.heads.tokens + op.slice_tokens - 1) / op.slice_tokens *
         (op.heads.heads + 2 * op.heads.kv_heads);
}

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 1, 2))
    heads_backward_kernel(const HeadsBackward given) {
  const HeadsBackward op = specialized<Promised>(given);
  const int64_t count = op.heads.heads + 2 * op.heads.kv_heads;
  slice_backward(op, HeadTeam::item() / count, HeadTeam::item() % count);
}

inline void heads_backward(const HeadsBackward& op) {
  launch(
      is_aligned_bf16(op) ? heads_backward_kernel<Format::kAlignedBf16> : heads_backward_kernel<>,
      HeadTeam::blocks_for(head_slices(op)), kThreads, op);
}

}  // namespace zerotrain::cuda
