#pragma once

#include <algorithm>
#include <cstdint>

namespace zerotrain {

// With more tokens than this, a dense matmul gets no faster.
constexpr int64_t kAmpleTokens = 8192;

// What a sublayer or a block takes on one tensor-parallel rank, for a PlannedBatch. The planner,
// the traffic estimate and the MFU all add these up, and know nothing else of the kinds of
// sublayer.
struct Cost {
  struct AllReduces {
    int64_t forward_bytes = 0;
    int64_t backward_bytes = 0;
    int64_t unread_bytes = 0;  // the part of forward's that recomputation leaves out
  };

  // A tensor-parallel region all-reduces its output in forward, and its input's gradient in
  // backward. Each has `bytes`.
  static AllReduces of_region(bool is_tensor_parallel, int64_t bytes) {
    return is_tensor_parallel ? AllReduces{bytes, bytes} : AllReduces{};
  }

  // Adds every field but `scratch_bytes`, whose peak depends on the order of the work.
  void add(const Cost& other) {
    saved_bytes += other.saved_bytes;
    output_bytes += other.output_bytes;
    cache_bytes += other.cache_bytes;
    flops += other.flops;
    flops_per_squared_length += other.flops_per_squared_length;
    all_reduces.forward_bytes += other.all_reduces.forward_bytes;
    all_reduces.backward_bytes += other.all_reduces.backward_bytes;
    all_reduces.unread_bytes += other.all_reduces.unread_bytes;
    ample_tokens = std::max(ample_tokens, other.ample_tokens);
  }

  int64_t saved_bytes = 0;    // from forward until backward
  int64_t scratch_bytes = 0;  // backward's peak of temporaries, on top of the saved bytes
  int64_t output_bytes = 0;   // for the next block; a sublayer leaves out the hidden states
  int64_t cache_bytes = 0;    // what generation keeps, if the tokens are one sequence
  // The model FLOPs of forward and backward, without recomputation. Attention adds
  // `flops_per_squared_length` for each sequence, times the square of its length.
  int64_t flops = 0;
  int64_t flops_per_squared_length = 0;
  AllReduces all_reduces;
  int64_t ample_tokens = kAmpleTokens;  // of a block: a larger tile is no faster
};

// The FLOPs for each token that is multiplied by a matrix: two for each element in forward, two for
// the input's gradient, and two for the matrix's own gradient if it trains.
constexpr int64_t matmul_flops(int64_t elements, bool trains) {
  return (trains ? 6 : 4) * elements;
}

}  // namespace zerotrain
