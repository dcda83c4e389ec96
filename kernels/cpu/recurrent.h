// CPU kernels for the short convolution, and for the unfused delta rule.
#pragma once

#include "kernels/cpu/elementwise.h"
#include "kernels/recurrent/ops.h"

namespace zerotrain::ZEROTRAIN_ISA {

// How many elements of the convolution's kernel fall on tokens of this token's sequence.
inline int64_t reach_of(const ShortConvolution& op, int64_t token) {
  return smaller(op.kernel_size, smaller(token, op.positions[token]) + 1);
}

inline void convolve(const ShortConvolution& op) {
  parallel_rows(op.tokens, op.channels, [&](int64_t token) {
    for_each_vector(0, op.channels, [op, token, reach = reach_of(op, token)](int64_t i, int64_t n) {
      Floats sum = op.bias.data != nullptr ? load(op.bias, i, n) : Floats{};
      for (int64_t back = 0; back < reach; ++back) {
        sum += load(op.x, (token - back) * op.x_stride + i, n) *
               load(op.weight, (op.kernel_size - 1 - back) * op.channels + i, n);
      }
      const Gate gate = gate_of(sum, op.function);
      const int64_t index = token * op.channels + i;
      store(op.out, index,
            op.d_out.data == nullptr ? sum * gate.value
                                     : load(op.d_out, index, n) * (gate.value + sum * gate.slope),
            n);
    });
  });
}

inline void add_to_weight_gradient(const ShortConvolution& op, int64_t token, Array sums) {
  for (int64_t back = 0; back < reach_of(op, token); ++back) {
    const Array sum = advance(sums, (op.kernel_size - 1 - back) * op.channels);
    for_each_vector(0, op.channels, [=](int64_t i, int64_t n) {
      const Floats term = load(op.out, token * op.channels + i, n) *
                          load(op.x, (token - back) * op.x_stride + i, n);
      store(sum, i, load(sum, i, n) + term, n);
    });
  }
}

inline void convolve_backward(const ShortConvolutionBackward& backward) {
  const ShortConvolution& op = backward.forward;
  parallel_rows(op.tokens, op.channels, [&](int64_t token) {
    for_each_vector(0, op.channels, [op, token, d_x = backward.d_x](int64_t i, int64_t n) {
      Floats sum{};
      for (int64_t ahead = 0; ahead < smaller(op.kernel_size, op.tokens - token); ++ahead) {
        if (op.positions[token + ahead] < ahead) continue;
        sum += load(op.out, (token + ahead) * op.channels + i, n) *
               load(op.weight, (op.kernel_size - 1 - ahead) * op.channels + i, n);
      }
      store(d_x, token * op.channels + i, sum, n);
    });
  });
  if (backward.d_weight_slices.data == nullptr) return;
  const int64_t step = backward.slice_tokens;
  parallel_rows((op.tokens + step - 1) / step, step * op.channels, [&](int64_t slice) {
    const Array sums = advance(backward.d_weight_slices, slice * op.kernel_size * op.channels);
    std::memset(sums.data, 0, op.kernel_size * op.channels * sizeof(float));
    for (int64_t token = slice * step; token < smaller((slice + 1) * step, op.tokens); ++token)
      add_to_weight_gradient(op, token, sums);
  });
}

// Forward substitution: each row of the inverse follows from the rows before it.
inline void invert_triangles(const InvertTriangles& op) {
  parallel_rows(op.count, op.size * op.size, [&](int64_t matrix) {
    const float* factors =
        static_cast<const float*>(op.triangles.data) + matrix * op.size * op.size;
    const Array out{static_cast<float*>(op.out.data) + matrix * op.size * op.size};
    for (int64_t row = 0; row < op.size; ++row) {
      for_each_vector(0, op.size, [=, size = op.size](int64_t i, int64_t n) {
        Floats sum = lane_numbers() == static_cast<uint32_t>(row - i) ? splat(1) : Floats{};
        for (int64_t before = i; before < row; ++before)
          sum -= factors[row * size + before] * load(out, before * size + i, n);
        store(out, row * size + i, sum, n);
      });
    }
  });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
