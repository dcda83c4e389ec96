#pragma once

#include <algorithm>
#include <cstdint>

#include "models/operations.h"

namespace zerotrain {

// With more tokens than this, a dense matmul gets no faster.
constexpr int64_t kAmpleTokens = 8192;

// What a sublayer or a block takes on one rank, for a PlannedBatch of that rank's own tokens. The
// planner and the MFU add these up, and know nothing else of the kinds of sublayer.
struct Cost {
  // The sizes of the buffers of one kind of collective.
  struct Collectives {
    void add(const Collectives& other) {
      forward_bytes += other.forward_bytes;
      backward_bytes += other.backward_bytes;
      unread_bytes += other.unread_bytes;
    }
    // The bytes of a forward that is recomputed.
    int64_t recomputed_bytes() const { return forward_bytes - unread_bytes; }

    int64_t forward_bytes = 0;
    int64_t backward_bytes = 0;
    int64_t unread_bytes = 0;  // the part of forward's that recomputation leaves out
  };

  // A parallel region communicates `bytes` in forward, and as many for their gradients.
  static Collectives of_region(bool is_parallel, int64_t bytes) {
    return is_parallel ? Collectives{bytes, bytes} : Collectives{};
  }

  // Adds every field but `scratch_bytes`, whose peak depends on the order of the work.
  void add(const Cost& other) {
    saved_bytes += other.saved_bytes;
    output_bytes += other.output_bytes;
    flops += other.flops;
    flops_per_squared_length += other.flops_per_squared_length;
    all_reduces.add(other.all_reduces);
    head_exchanges.add(other.head_exchanges);
    expert_exchanges.add(other.expert_exchanges);
    operations.add(other.operations);
    ample_tokens = std::max(ample_tokens, other.ample_tokens);
  }

  int64_t saved_bytes = 0;    // from forward until backward
  int64_t scratch_bytes = 0;  // backward's peak of temporaries, on top of the saved bytes
  int64_t output_bytes = 0;   // for the next block; a sublayer leaves out the hidden states
  // The model FLOPs of forward and backward, without recomputation. Attention adds
  // `flops_per_squared_length` for each sequence, times the square of its length.
  int64_t flops = 0;
  int64_t flops_per_squared_length = 0;
  Collectives all_reduces;       // of tensor parallelism
  Collectives head_exchanges;    // the all-to-alls of sequence parallelism
  Collectives expert_exchanges;  // the all-to-alls of expert parallelism
  Operations operations;
  bool is_recomputed = false;  // of a block: under recomputation, backward repeats its forward
  int64_t ample_tokens = kAmpleTokens;  // of a block: a larger tile is no faster
};

// The FLOPs for each token that is multiplied by a matrix: two for each element in forward, two for
// the input's gradient, and two for the matrix's own gradient if it trains.
constexpr int64_t matmul_flops(int64_t elements, bool trains) {
  return (trains ? 6 : 4) * elements;
}

}  // namespace zerotrain
