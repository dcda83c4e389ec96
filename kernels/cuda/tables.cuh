// CUDA kernels that use look-up tables: the embedding's backward, and NF4 dequantisation.
#pragma once

#include "kernels/cuda/grid.cuh"

namespace zerotrain::cuda {

// The first occurrence of an id sums the gradients of all its occurrences, so no two threads share
// an element of the table.
__global__ void __launch_bounds__(kThreads) embedding_backward_kernel(const EmbeddingBackward op) {
  for_each_chunk_of_rows(op.tokens, op.embedding_size, [&](int64_t first, int64_t i) {
    const int64_t id = op.sorted_ids[first];
    if (id < 0 || id >= op.rows || id == op.padding_id) return;
    if (first > 0 && op.sorted_ids[first - 1] == id) return;
    Chunk sum{};
    for (int64_t at = first; at < op.tokens && op.sorted_ids[at] == id; ++at)
      sum = sum + load(advance(op.d_out, op.order[at] * op.embedding_size), i, op.embedding_size);
    const Array row = advance(op.d_table, id * op.embedding_size);
    store(row, i, op.embedding_size, load(row, i, op.embedding_size) + sum);
  });
}

inline void embedding_backward(const EmbeddingBackward& op) {
  launch(embedding_backward_kernel, blocks_for(op.tokens * op.embedding_size), kThreads, op);
}

// A word of codes is one chunk of the result.
__global__ void __launch_bounds__(kThreads) expand_nf4_kernel(const ExpandNf4 op) {
  // Reads of different entries of a kernel parameter would be serialised.
  __shared__ float levels[16];
  if (threadIdx.x == 0) {
#pragma unroll
    for (int code = 0; code < 16; ++code) levels[code] = op.levels[code];
  }
  __syncthreads();
  for_each_chunk_of_rows(op.parts, op.part_size, [&](int64_t part, int64_t i) {
    const unsigned* words = static_cast<const unsigned*>(op.packed.data) + part * op.part_words;
    const unsigned codes = words[i / 8];
    Chunk values;
    for (int k = 0; k < kChunk; ++k) {
      const float scale = __uint_as_float(words[op.part_size / 8 + ((i + k) >> op.block_bits)]);
      values[k] = levels[codes >> 4 * (k ^ 1) & 15] * scale;
    }
    store(advance(op.out, part * op.part_size), i, op.part_size, values);
  });
}

inline void expand_nf4(const ExpandNf4& op) {
  launch(expand_nf4_kernel, blocks_for(op.parts * op.part_size), kThreads, op);
}

}  // namespace zerotrain::cuda
