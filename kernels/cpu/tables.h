// CPU kernels that use look-up tables: the embedding's backward, and NF4 dequantisation.
#pragma once

#include "kernels/cpu/parallel.h"

namespace zerotrain::ZEROTRAIN_ISA {

inline void embedding_backward(const EmbeddingBackward& op) {
  parallel_rows(op.tokens, op.embedding_size, [&](int64_t first) {
    const int64_t id = op.sorted_ids[first];
    if (id < 0 || id >= op.rows || id == op.padding_id) return;
    if (first > 0 && op.sorted_ids[first - 1] == id) return;
    for_each_vector(0, op.embedding_size, [op, first, id](int64_t i, int64_t n) {
      Floats sum{};
      for (int64_t at = first; at < op.tokens && op.sorted_ids[at] == id; ++at)
        sum += load(op.d_out, op.order[at] * op.embedding_size + i, n);
      store(op.d_table, id * op.embedding_size + i,
            load(op.d_table, id * op.embedding_size + i, n) + sum, n);
    });
  });
}

// The levels of the codes from `index` on, which is a multiple of kLanes.
inline Floats nf4_levels(const ExpandNf4& op, const uint8_t* codes, int64_t index) {
#ifdef __AVX512F__
  const __m128i pairs = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes + index / 2));
  const auto twice =
      bits_as<Words>(_mm512_maskz_cvtepu8_epi32(0xFFFF, _mm_unpacklo_epi8(pairs, pairs)));
  const Words in_low_bits = twice >> Words{4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0};
  return _mm512_maskz_permutexvar_ps(0xFFFF, bits_as<__m512i>(in_low_bits),
                                     _mm512_loadu_ps(op.levels));
#else
  Floats levels{};
  for (int lane = 0; lane < kLanes; lane += 2) {
    levels[lane] = op.levels[codes[(index + lane) / 2] >> 4];
    levels[lane + 1] = op.levels[codes[(index + lane) / 2] & 15];
  }
  return levels;
#endif
}

inline void expand_nf4(const ExpandNf4& op) {
  for (int64_t part = 0; part < op.parts; ++part) {
    const float* words = static_cast<const float*>(op.packed.data) + part * op.part_words;
    const float* scales = words + op.part_size / 8;
    const Array out = advance(op.out, part * op.part_size);
    parallel_spans(op.part_size, [op, words, scales, out](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; i += kLanes) {
        Floats scale = splat(scales[i >> op.block_bits]);
        if (1 << op.block_bits < kLanes) {
          for (int lane = 1; lane < kLanes; ++lane)
            scale[lane] = scales[(i + lane) >> op.block_bits];
        }
        store(out, i, nf4_levels(op, reinterpret_cast<const uint8_t*>(words), i) * scale);
      }
    });
  }
}

}  // namespace zerotrain::ZEROTRAIN_ISA
