// CUDA kernels for activations.
#pragma once

#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/specialization.cuh"

namespace zerotrain::cuda {

template <class Visitor>
__host__ __device__ void describe(ActivationForward& op, Visitor& visit) {
  visit.size(op.columns);
  visit.activations(op.x);
  visit.activations(op.out);
}

template <class Visitor>
__host__ __device__ void describe(ActivationBackward& op, Visitor& visit) {
  describe(op.forward, visit);
  visit.activations(op.d_x);
}

// Every activation is x times a gate between 0 and 1.
struct Gate {
  float value;
  float slope;
};

__device__ inline Gate gate_of(float x, Activation function) {
  if (function == Activation::kRelu) return {x > 0 ? 1.0F : 0.0F, 0};
  if (function == Activation::kGelu)
    return {0.5F + 0.5F * erff(x * 0.70710678F), 0.39894228F * expf(-0.5F * x * x)};
  // GELU's tanh form is a sigmoid too, of a cubic.
  const bool is_gelu = function == Activation::kGeluTanh;
  const float linear = is_gelu ? 1.59576912F : function == Activation::kClamped ? kClampedSlope : 1;
  const float cubic = is_gelu ? 1.59576912F * 0.044715F : 0;
  const float value = 1 / (1 + expf(-x * (linear + cubic * x * x)));
  return {value, value * (1 - value) * (linear + 3 * cubic * x * x)};
}

// What the activation is multiplied by: the row's second half, or ones.
__device__ inline Chunk load_up(const ActivationForward& op, Array row, int64_t i) {
  return op.gated ? load(advance(row, op.columns), i, op.columns) : Chunk{{1, 1, 1, 1, 1, 1, 1, 1}};
}

// The activation's input and the factor that multiplies its result, after any clamping, and their
// derivatives by the row's elements.
struct ActivationInputs {
  __device__ ActivationInputs(float first, float second, Activation function)
      : x(first), up(second) {
    if (function != Activation::kClamped) return;
    if (x > kClampedLimit) {
      x = kClampedLimit;
      x_slope = 0;
    }
    if (fabsf(up) > kClampedLimit) {
      up = copysignf(kClampedLimit, up);
      up_slope = 0;
    }
    up += 1;
  }

  float x;
  float up;
  float x_slope = 1;
  float up_slope = 1;
};

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads)
    activation_forward_kernel(const ActivationForward given) {
  const ActivationForward op = specialized<Promised>(given);
  for_each_chunk_of_rows(op.rows, op.columns, [&](int64_t row, int64_t i) {
    const Array input = advance(op.x, row * op.columns * (op.gated ? 2 : 1));
    const Chunk up = load_up(op, input, i);
    Chunk x = load(input, i, op.columns);
    for (int k = 0; k < kChunk; ++k) {
      const ActivationInputs in(x[k], up[k], op.function);
      x[k] = in.x * (gate_of(in.x, op.function).value * in.up);
    }
    store(advance(op.out, row * op.columns), i, op.columns, x);
  });
}

inline void activation_forward(const ActivationForward& op) {
  launch(is_aligned_bf16(op) ? activation_forward_kernel<Format::kAlignedBf16>
                             : activation_forward_kernel<>,
         blocks_for(op.rows * op.columns), kThreads, op);
}

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads)
    activation_backward_kernel(const ActivationBackward given) {
  const ActivationBackward backward = specialized<Promised>(given);
  const ActivationForward op = backward.forward;
  for_each_chunk_of_rows(op.rows, op.columns, [&](int64_t row, int64_t i) {
    const int64_t first = row * op.columns * (op.gated ? 2 : 1);
    const Chunk d_out = load(advance(op.out, row * op.columns), i, op.columns);
    const Chunk x = load(advance(op.x, first), i, op.columns);
    const Chunk up = load_up(op, advance(op.x, first), i);
    Chunk d_x;
    Chunk d_up;
    for (int k = 0; k < kChunk; ++k) {
      const ActivationInputs in(x[k], up[k], op.function);
      const Gate gate = gate_of(in.x, op.function);
      d_x[k] = d_out[k] * in.up * (gate.value + in.x * gate.slope) * in.x_slope;
      d_up[k] = d_out[k] * in.x * gate.value * in.up_slope;
    }
    store(advance(backward.d_x, first), i, op.columns, d_x);
    if (op.gated) store(advance(backward.d_x, first + op.columns), i, op.columns, d_up);
  });
}

inline void activation_backward(const ActivationBackward& op) {
  launch(is_aligned_bf16(op) ? activation_backward_kernel<Format::kAlignedBf16>
                             : activation_backward_kernel<>,
         blocks_for(op.forward.rows * op.forward.columns), kThreads, op);
}

}  // namespace zerotrain::cuda
