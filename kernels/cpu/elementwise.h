// CPU kernels for activations.
#pragma once

#include "kernels/cpu/parallel.h"

namespace zerotrain::ZEROTRAIN_ISA {

inline Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp(-x)); }

// Every activation is x times a gate.
struct Gate {
  Floats value;
  Floats slope;
};

inline Gate gate_of(Floats x, Activation function) {
  if (function == Activation::kRelu) return {x > 0 ? splat(1) : Floats{}, Floats{}};
  if (function == Activation::kSquaredRelu)
    return {x > 0 ? x : Floats{}, x > 0 ? splat(1) : Floats{}};
  if (function == Activation::kIdentity) return {splat(1), Floats{}};
  if (function == Activation::kGelu) {
    // The normal distribution's tail, by Abramowitz and Stegun's 26.2.17: within 8e-8.
    const Floats density = 0.39894228F * exp(-0.5F * x * x);
    const Floats t = 1.0F / (1.0F + 0.2316419F * larger(x, -x));
    const Floats tail =
        density * t *
        (0.31938153F +
         t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
    return {x > 0 ? 1.0F - tail : tail, density};
  }
  // GELU's tanh form is a sigmoid too, of a cubic.
  const bool is_gelu = function == Activation::kGeluTanh;
  const float linear = is_gelu ? 1.59576912F : function == Activation::kClamped ? kClampedSlope : 1;
  const float cubic = is_gelu ? 1.59576912F * 0.044715F : 0;
  const Floats value = sigmoid(x * (linear + cubic * x * x));
  return {value, value * (1.0F - value) * (linear + 3 * cubic * x * x)};
}

// The activation's input and the factor that multiplies its result, after any clamping, and their
// derivatives by the row's elements.
struct ActivationInputs {
  [[gnu::always_inline]] ActivationInputs(const ActivationForward& op, int64_t index, int64_t n)
      : x(load(op.x, index, n)), up(op.gated ? load(op.x, index + op.columns, n) : splat(1)) {
    if (op.function != Activation::kClamped) return;
    const Floats limit = splat(kClampedLimit);
    x_slope = x > limit ? Floats{} : x_slope;
    up_slope = larger(up, -up) > limit ? Floats{} : up_slope;
    x = smaller(limit, x);
    up = larger(-limit, smaller(limit, up)) + 1.0F;
  }

  [[gnu::always_inline]] Floats activated(const Gate& gate) const { return x * gate.value * up; }
  [[gnu::always_inline]] Floats d_x(const Gate& gate, Floats d_out) const {
    return d_out * up * (gate.value + x * gate.slope) * x_slope;
  }
  [[gnu::always_inline]] Floats d_up(const Gate& gate, Floats d_out) const {
    return d_out * x * gate.value * up_slope;
  }

  Floats x;
  Floats up;
  Floats x_slope = splat(1);
  Floats up_slope = splat(1);
};

inline void activation_forward(const ActivationForward& op) {
  parallel_rows(op.rows, op.columns, [&](int64_t row) {
    const int64_t first = row * op.columns * (op.gated ? 2 : 1);
    for_each_vector(0, op.columns, [op, first, row](int64_t i, int64_t n) {
      const ActivationInputs in(op, first + i, n);
      store(op.out, row * op.columns + i, in.activated(gate_of(in.x, op.function)), n);
    });
  });
}

inline void activation_backward(const ActivationBackward& backward) {
  const ActivationForward& op = backward.forward;
  parallel_rows(op.rows, op.columns, [&](int64_t row) {
    const int64_t first = row * op.columns * (op.gated ? 2 : 1);
    for_each_vector(0, op.columns, [op, d_x = backward.d_x, first, row](int64_t i, int64_t n) {
      const ActivationInputs in(op, first + i, n);
      const Floats d_out = load(op.out, row * op.columns + i, n);
      const Gate gate = gate_of(in.x, op.function);
      store(d_x, first + i, in.d_x(gate, d_out), n);
      if (op.gated) store(d_x, first + op.columns + i, in.d_up(gate, d_out), n);
    });
  });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
