// CUDA kernels that apply QK-norm and RoPE to attention's heads. A team of neighbouring threads
// takes a head: at a head size of 128, each thread has one chunk of either half.
#pragma once

#include "kernels/cuda/grid.cuh"

namespace zerotrain::cuda {

constexpr int kTeam = kWarp < 8 ? kWarp : 8;
constexpr int64_t kTeamSpan = int64_t{kTeam} * kChunk;

// Calls body(index) for this team's share of [0, count). The index may pass `count`, so that all
// teams of a block make equally many calls.
template <class Body>
__device__ void for_each_of_team(int64_t count, Body body) {
  constexpr int64_t kTeams = kThreads / kTeam;
  for (int64_t first = blockIdx.x * kTeams; first < count; first += gridDim.x * kTeams)
    body(first + threadIdx.x / kTeam);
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
    for (int64_t i = own_offset(); normalized && i < size; i += kTeamSpan) {
      const Chunk values = load(x, i, size);
      for (int k = 0; k < kChunk; ++k) squares += values[k] * values[k];
    }
    factor = rsqrtf(mean_of_team(squares, op.head_size) + op.epsilon);
  }

  __device__ static int64_t own_offset() { return int64_t{threadIdx.x % kTeam} * kChunk; }

  __device__ static float mean_of_team(float sum, int64_t count) {
    for (int distance = kTeam / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(0xFFFFFFFFU, sum, distance);
    return sum / static_cast<float>(count);
  }

  __device__ Chunk unit(int64_t i, int64_t end) const { return load(x, i, end) * factor; }

  // Calls visit(index, end, chunk) for this thread's share of what read(index, end) gives, rotated
  // by RoPE.
  template <class Read, class Visit>
  __device__ void for_each_rotated(float direction, Read read, Visit visit) const {
    for (int64_t i = own_offset(); i < pairs; i += kTeamSpan) {
      const Chunk cos = load(cosines, i, pairs);
      const Chunk sin = load(sines, i, pairs) * direction;
      const Chunk low = read(i, pairs);
      const Chunk high = read(pairs + i, 2 * pairs);
      visit(i, pairs, low * cos + high * sin * -1.0F);
      visit(pairs + i, 2 * pairs, high * cos + low * sin);
    }
    for (int64_t i = 2 * pairs + own_offset(); i < size; i += kTeamSpan)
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

__global__ void __launch_bounds__(kThreads, 1) heads_forward_kernel(const HeadsForward op) {
  const int64_t count = heads_to_write(op);
  for_each_of_team(op.heads.tokens * count, [&](int64_t index) {
    const Head head(op.heads, index / count, index % count);
    const Array out = advance(op.out, head.first);
    const auto read = [&](int64_t i, int64_t end) {
      return head.normalized ? head.unit(i, end) * load(head.weight, i, end) : load(head.x, i, end);
    };
    head.for_each_rotated(
        1, read, [&](int64_t i, int64_t end, const Chunk& chunk) { store(out, i, end, chunk); });
  });
}

inline void heads_forward(const HeadsForward& op) {
  launch(heads_forward_kernel, blocks_for(op.heads.tokens * heads_to_write(op) * kTeamSpan),
         kThreads, op);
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
  if (op.query_weight.data != nullptr) along_unit = Head::mean_of_team(along_unit, op.head_size);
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

__global__ void __launch_bounds__(kThreads, 1) heads_backward_kernel(const HeadsBackward op) {
  const int64_t count = op.heads.heads + 2 * op.heads.kv_heads;
  for_each_of_team(head_slices(op),
                   [&](int64_t index) { slice_backward(op, index / count, index % count); });
}

inline void heads_backward(const HeadsBackward& op) {
  launch(heads_backward_kernel, blocks_for(head_slices(op) * kTeamSpan), kThreads, op);
}

}  // namespace zerotrain::cuda
