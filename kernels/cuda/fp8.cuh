// CUDA kernels that quantise to FP8. They make the codes with integer instructions, since GPUs of
// capability 8.9 run the code for 8.0, which has no conversion.
#pragma once

#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/fp8/ops.h"

namespace zerotrain::cuda {

constexpr int kMantissaBits = 23;
constexpr int kExponentBias = 127;

__device__ inline int exponent_of(float positive) {
  return static_cast<int>(__float_as_uint(positive) >> kMantissaBits) - kExponentBias;
}

__device__ inline float power_of_two(int exponent) {
  return __uint_as_float(static_cast<unsigned>(exponent + kExponentBias) << kMantissaBits);
}

__device__ inline float fp8_scale_for(float most) {
  const float below = power_of_two(exponent_of(fmaxf(most * 0x1p-8F, kLeastFp8Scale)));
  return most <= below * kGreatestFp8 ? below : 2 * below;
}

// The factor gives the float the same exponent field as its code, even where that is subnormal.
// What is left is to round the mantissa to three bits, with ties to even.
__device__ inline unsigned fp8_code(float fitting) {
  const unsigned bits = __float_as_uint(fitting * 0x1p-120F);
  return ((bits + 0x7FFFFU + (bits >> 20 & 1)) >> 20 & 0x7FU) | (bits >> 24 & 0x80U);
}

__device__ inline void store_codes(uint8_t* codes, const Chunk& x) {
  const auto word = [&](int k) {
    return fp8_code(x[k]) | fp8_code(x[k + 1]) << 8 | fp8_code(x[k + 2]) << 16 |
           fp8_code(x[k + 3]) << 24;
  };
  *reinterpret_cast<uint2*>(codes) = {word(0), word(4)};
}

// A chunk at the same column of each of a row's equal parts.
template <int Parts>
struct PackedParts {
  PackedChunk of[Parts];
};

// Quantises a row whose parts have `columns` each, and whose chunks `source(column)` gives. The
// scale needs a sweep of its own. The first `Stashed` columns wait in shared memory for the second
// sweep, and the others are asked for again. A row past the last one has no columns.
template <class Row, int Parts, int Stashed, class Source>
__device__ void quantize_row(const Fp8Output& out, int64_t row, int64_t columns, Source source) {
  __shared__ PackedChunk stash[Parts][Stashed > 0 ? Stashed / kChunk : 1];
  // The bits of magnitudes are ordered as the magnitudes are, and put NaN above infinity.
  unsigned most_bits = 0;
  Row::for_each_chunk(columns, [&](int64_t i) {
    const PackedParts<Parts> x = source(i);
    for (int part = 0; part < Parts; ++part) {
      const Chunk values = unpack(x.of[part]);
      for (int k = 0; k < kChunk; ++k) {
        const unsigned bits = __float_as_uint(values[k]) & 0x7FFFFFFFU;
        most_bits = bits > most_bits ? bits : most_bits;
      }
      if (Stashed > 0 && i < Stashed) stash[part][i / kChunk] = x.of[part];
    }
  });
  const float scale = fp8_scale_for(Row::max(fminf(__uint_as_float(most_bits), INFINITY)));
  if (Row::offset() == 0 && columns > 0) static_cast<float*>(out.scales.data)[row] = scale;
  const float inverse = 1 / scale;
  uint8_t* const codes = out.codes + row * Parts * columns;
  Row::for_each_chunk(columns, [&](int64_t i) {
    PackedParts<Parts> x;
    if (Stashed > 0 && i < Stashed) {
      for (int part = 0; part < Parts; ++part) x.of[part] = stash[part][i / kChunk];
    } else {
      x = source(i);
    }
    for (int part = 0; part < Parts; ++part)
      store_codes(codes + part * columns + i, unpack(x.of[part]) * inverse);
  });
}

// The second sweep finds the row in the cache.
template <class Row>
__device__ void quantize_stored_row(const QuantizeRows& op) {
  const int64_t row = Row::item();
  const Array x = advance({op.x.data, DType::kBf16}, row * op.columns);
  quantize_row<Row, 1, 0>(op.out, row, row < op.rows ? op.columns : 0,
                          [&](int64_t i) { return PackedParts<1>{{load_packed(x, i)}}; });
}

template <class Row>
__global__ void __launch_bounds__(kThreads) quantize_rows_kernel(const QuantizeRows op) {
  quantize_stored_row<Row>(op);
}

// A warp needs no barrier. But with long rows, all the resident warps' would not fit the cache.
inline void quantize_rows(const QuantizeRows& op) {
  using Warp = Team<32>;
  constexpr int64_t kLongestForAWarp = 2048;
  if (op.columns <= kLongestForAWarp)
    return launch(quantize_rows_kernel<Warp>, Warp::blocks_for(op.rows), kThreads, op);
  launch(quantize_rows_kernel<WideRow>, WideRow::blocks_for(op.rows), kThreads, op);
}

__global__ void __launch_bounds__(kThreads, 4) norm_to_fp8_kernel(const NormToFp8 op) {
  const NormForward forward = specialized<Format::kAlignedBf16>(op.forward);
  normalize_row<WideRow>(forward);
  quantize_stored_row<WideRow>({forward.norm.rows, forward.norm.columns, forward.out, op.out});
}

inline void norm_to_fp8(const NormToFp8& op) {
  launch(norm_to_fp8_kernel, WideRow::blocks_for(op.forward.norm.rows), kThreads, op);
}

// This many values take 40 KiB, so that five blocks fit an H100's multiprocessor.
constexpr int kStashedValues = 20480;

template <bool IsSwiglu>
__global__ void __launch_bounds__(kThreads, 4) activation_to_fp8_kernel(const ActivationToFp8 op) {
  const ActivationForward forward =
      with_function<IsSwiglu>(specialized<Format::kAlignedBf16>(op.forward));
  const int64_t row = blockIdx.x;
  quantize_row<WideRow, 1, kStashedValues>(op.out, row, forward.columns, [&](int64_t i) {
    return PackedParts<1>{{pack(activated(forward, row, i))}};
  });
}

inline void activation_to_fp8(const ActivationToFp8& op) {
  launch(is_swiglu(op.forward) ? activation_to_fp8_kernel<true> : activation_to_fp8_kernel<false>,
         static_cast<unsigned>(op.forward.rows), kThreads, op);
}

template <bool IsSwiglu>
__global__ void __launch_bounds__(kThreads, 4)
    activation_backward_to_fp8_kernel(const ActivationBackwardToFp8 op) {
  const ActivationForward forward =
      with_function<IsSwiglu>(specialized<Format::kAlignedBf16>(op.forward));
  const int64_t row = blockIdx.x;
  quantize_row<WideRow, 2, kStashedValues / 2>(op.d_x, row, forward.columns, [&](int64_t i) {
    const ActivationGradients gradients(forward, row, i);
    return PackedParts<2>{{pack(gradients.d_x), pack(gradients.d_up)}};
  });
}

inline void activation_backward_to_fp8(const ActivationBackwardToFp8& op) {
  launch(is_swiglu(op.forward) ? activation_backward_to_fp8_kernel<true>
                               : activation_backward_to_fp8_kernel<false>,
         static_cast<unsigned>(op.forward.rows), kThreads, op);
}

// Halves four codes `times` times, from 0 to 15. Those that end below the least normal number
// become 0, which at 15 is all of them.
__device__ inline unsigned halved_codes(unsigned codes, unsigned times) {
  constexpr unsigned kTopBits = 0x80808080U;
  constexpr unsigned kExponentStep = 0x08080808U;
  const unsigned stays_normal = ((codes | kTopBits) - (times + 1) * kExponentStep) & kTopBits;
  const unsigned kept = (stays_normal >> 7) * 0xFFU;
  return (codes & kept) - (times * kExponentStep & kept);
}

// Transposes four words of four bytes.
__device__ inline void transpose_bytes(unsigned (&words)[4]) {
  const unsigned first_low = __byte_perm(words[0], words[1], 0x5140);
  const unsigned first_high = __byte_perm(words[0], words[1], 0x7362);
  const unsigned last_low = __byte_perm(words[2], words[3], 0x5140);
  const unsigned last_high = __byte_perm(words[2], words[3], 0x7362);
  words[0] = __byte_perm(first_low, last_low, 0x5410);
  words[1] = __byte_perm(first_low, last_low, 0x7632);
  words[2] = __byte_perm(first_high, last_high, 0x5410);
  words[3] = __byte_perm(first_high, last_high, 0x7632);
}

// A thread transposes a patch of 16 rows and 8 columns in its registers. The 32 patches of a warp
// form a square, so that it reads and writes 64 bytes in a row.
constexpr int kPatchRows = 16;
constexpr int kSquareSide = 64;
constexpr int kPatchesAcross = kSquareSide / kChunk;
constexpr int kPatchesInSquare = kPatchesAcross * (kSquareSide / kPatchRows);

__host__ __device__ inline unsigned squares_in(int64_t length) {
  return static_cast<unsigned>((length + kSquareSide - 1) / kSquareSide);
}

__device__ inline int exponent_share(float scale, ScaleShare share) {
  const int whole = exponent_of(scale);
  return (whole + (share == ScaleShare::kUpperHalf ? 1 : 0)) >>
         (share == ScaleShare::kWhole ? 0 : 1);
}

__global__ void __launch_bounds__(kThreads, 3) transpose_fp8_kernel(const TransposeFp8 op) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  const unsigned square = thread / kPatchesInSquare;
  const unsigned patch = thread % kPatchesInSquare;
  const int64_t first_row =
      int64_t{square / squares_in(op.columns)} * kSquareSide + patch / kPatchesAcross * kPatchRows;
  const int64_t first_column =
      int64_t{square % squares_in(op.columns)} * kSquareSide + patch % kPatchesAcross * kChunk;
  if (first_row >= op.rows || first_column >= op.columns) return;
  const float greatest = *static_cast<const float*>(op.greatest.data);
  const int top = exponent_share(greatest, op.share);
  const float* scales = static_cast<const float*>(op.scales.data) + first_row;
  const uint8_t* codes = op.codes + first_row * op.columns + first_column;
  const int present =
      static_cast<int>(op.rows - first_row < kPatchRows ? op.rows - first_row : kPatchRows);

  unsigned words[2][kPatchRows / 4][4];  // by half of the columns, and by four rows
#pragma unroll
  for (int r = 0; r < kPatchRows; ++r) {
    // Padding reads the patch's first row, so that no branch divides the loads.
    const int source = r < present ? r : 0;
    const uint2 row = *reinterpret_cast<const uint2*>(codes + source * op.columns);
    const int below_top = top - exponent_share(scales[source], op.share) + (r < present ? 0 : 15);
    const auto times = static_cast<unsigned>(below_top < 15 ? below_top : 15);
    words[0][r / 4][r % 4] = halved_codes(row.x, times);
    words[1][r / 4][r % 4] = halved_codes(row.y, times);
  }
  const int64_t stride = (op.rows + kFp8Alignment - 1) / kFp8Alignment * kFp8Alignment;
  uint8_t* const out = op.out.codes + first_column * stride + first_row;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto& fours = words[half];
    for (auto& four : fours) transpose_bytes(four);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      *reinterpret_cast<uint4*>(out + (4 * half + k) * stride) = {fours[0][k], fours[1][k],
                                                                  fours[2][k], fours[3][k]};
    }
  }
  if (first_row > 0) return;
  for (int k = 0; k < kChunk; ++k) {
    static_cast<float*>(op.out.scales.data)[first_column + k] =
        greatest < INFINITY ? power_of_two(top) : greatest;
  }
}

inline void transpose_fp8(const TransposeFp8& op) {
  const unsigned threads = squares_in(op.rows) * squares_in(op.columns) * kPatchesInSquare;
  launch(transpose_fp8_kernel, (threads + kThreads - 1) / kThreads, kThreads, op);
}

}  // namespace zerotrain::cuda
