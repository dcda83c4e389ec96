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

// Every activation is x times a gate.
struct Gate {
  float value;
  float slope;
};

__device__ inline Gate gate_of(float x, Activation function) {
  if (function == Activation::kRelu) return {x > 0 ? 1.0F : 0.0F, 0};
  if (function == Activation::kSquaredRelu) return {fmaxf(x, 0), x > 0 ? 1.0F : 0.0F};
  if (function == Activation::kIdentity) return {1, 0};
  if (function == Activation::kGelu)
    return {0.5F + 0.5F * erff(x * 0.70710678F), 0.39894228F * expf(-0.5F * x * x)};
  // GELU's tanh form is a sigmoid too, of a cubic.
  const bool is_gelu = function == Activation::kGeluTanh;
  const float linear = is_gelu ? 1.59576912F : function == Activation::kClamped ? kClampedSlope : 1;
  const float cubic = 1.59576912F * 0.044715F;
  const float value = __fdividef(1, 1 + fast_exp(-x * (is_gelu ? linear + cubic * x * x : linear)));
  return {value, value * (1 - value) * (is_gelu ? linear + 3 * cubic * x * x : linear)};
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

  __device__ float activated(Gate gate) const { return x * (gate.value * up); }
  __device__ float d_x(Gate gate, float d_out) const {
    return d_out * up * (gate.value + x * gate.slope) * x_slope;
  }
  __device__ float d_up(Gate gate, float d_out) const { return d_out * x * gate.value * up_slope; }

  float x;
  float up;
  float x_slope = 1;
  float up_slope = 1;
};

// Nearly every model has a gated SiLU, so that has a form without the other functions' branches.
inline bool is_swiglu(const ActivationForward& op) {
  return op.gated && op.function == Activation::kSilu;
}

template <bool IsSwiglu>
__device__ ActivationForward with_function(ActivationForward op) {
  if constexpr (IsSwiglu) {
    op.gated = true;
    op.function = Activation::kSilu;
  }
  return op;
}

__device__ inline int64_t input_start(const ActivationForward& op, int64_t row) {
  return row * op.columns * (op.gated ? 2 : 1);
}

__device__ inline Chunk activated(const ActivationForward& op, int64_t row, int64_t i) {
  const Array input = advance(op.x, input_start(op, row));
  const Chunk up = load_up(op, input, i);
  Chunk x = load(input, i, op.columns);
  for (int k = 0; k < kChunk; ++k) {
    const ActivationInputs in(x[k], up[k], op.function);
    x[k] = in.activated(gate_of(in.x, op.function));
  }
  return x;
}

template <Format Promised = Format::kAny, bool IsSwiglu = false>
__global__ void __launch_bounds__(kThreads)
    activation_forward_kernel(const ActivationForward given) {
  const ActivationForward op = with_function<IsSwiglu>(specialized<Promised>(given));
  for_each_chunk_of_rows(op.rows, op.columns, [&](int64_t row, int64_t i) {
    store(advance(op.out, row * op.columns), i, op.columns, activated(op, row, i));
  });
}

inline void activation_forward(const ActivationForward& op) {
  constexpr Format kUsual = Format::kAlignedBf16;
  const auto usual =
      is_swiglu(op) ? activation_forward_kernel<kUsual, true> : activation_forward_kernel<kUsual>;
  launch(is_aligned_bf16(op) ? usual : activation_forward_kernel<>,
         blocks_for(op.rows * op.columns), kThreads, op);
}

struct ActivationGradients {
  // The output's gradient is in `op.out`.
  __device__ ActivationGradients(const ActivationForward& op, int64_t row, int64_t i) {
    const Array input = advance(op.x, input_start(op, row));
    const Chunk d_out = load(advance(op.out, row * op.columns), i, op.columns);
    const Chunk x = load(input, i, op.columns);
    const Chunk up = load_up(op, input, i);
    for (int k = 0; k < kChunk; ++k) {
      const ActivationInputs in(x[k], up[k], op.function);
      const Gate gate = gate_of(in.x, op.function);
      d_x[k] = in.d_x(gate, d_out[k]);
      d_up[k] = in.d_up(gate, d_out[k]);
    }
  }

  Chunk d_x;
  Chunk d_up;
};

template <Format Promised = Format::kAny, bool IsSwiglu = false>
__global__ void __launch_bounds__(kThreads)
    activation_backward_kernel(const ActivationBackward given) {
  const ActivationBackward backward = specialized<Promised>(given);
  const ActivationForward op = with_function<IsSwiglu>(backward.forward);
  for_each_chunk_of_rows(op.rows, op.columns, [&](int64_t row, int64_t i) {
    const ActivationGradients gradients(op, row, i);
    const Array d_input = advance(backward.d_x, input_start(op, row));
    store(d_input, i, op.columns, gradients.d_x);
    if (op.gated) store(advance(d_input, op.columns), i, op.columns, gradients.d_up);
  });
}

inline void activation_backward(const ActivationBackward& op) {
  constexpr Format kUsual = Format::kAlignedBf16;
  const auto usual = is_swiglu(op.forward) ? activation_backward_kernel<kUsual, true>
                                           : activation_backward_kernel<kUsual>;
  launch(is_aligned_bf16(op) ? usual : activation_backward_kernel<>,
         blocks_for(op.forward.rows * op.forward.columns), kThreads, op);
}

}  // namespace zerotrain::cuda
