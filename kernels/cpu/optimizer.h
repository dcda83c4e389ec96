// CPU kernels for gradient accumulation, the gradient norm and the optimizer's update.
#pragma once

#include "kernels/cpu/noise.h"
#include "kernels/weight_rounding.h"

namespace zerotrain::ZEROTRAIN_ISA {

// Gives the positions of an update's elements in their unsharded tensor, a vector at a time from
// `index` on.
class Positions {
 public:
  Positions(const RoundingNoise& box, int64_t index)
      : run_(box.run),
        stride_(box.stride),
        run_start_(box.offset + (box.first + index) / box.run * box.stride),
        in_run_((box.first + index) % box.run) {}

  Words next() {
    if (in_run_ + kLanes < run_) {
      in_run_ += kLanes;
      return static_cast<uint32_t>(run_start_ + in_run_ - kLanes) + lane_numbers();
    }
    Words positions{};
    for (int lane = 0; lane < kLanes; ++lane) {
      positions[lane] = static_cast<uint32_t>(run_start_ + in_run_);
      if (++in_run_ < run_) continue;
      in_run_ = 0;
      run_start_ += stride_;
    }
    return positions;
  }

 private:
  int64_t run_;
  int64_t stride_;
  int64_t run_start_;
  int64_t in_run_;
};

inline void store_weights(Array target, int64_t index, Floats exact, Words positions,
                          int64_t count) {
  const auto bits = bits_as<Words>(exact);
  const Words hash =
      ((bits >> 16) * kRoundingPeriod + positions % kRoundingPeriod) * kFibonacciFactor;
  if (target.dtype != DType::kBf16)
    return store(target, index, round_stochastically(target, exact, hash >> kHashShiftFp16), count);
  // The usual case does without `store`, which would round a second time.
  // NOLINTNEXTLINE(misc-redundant-expression): a NaN stays one
  const Words rounded = exact == exact ? bits + (hash >> kHashShiftBf16) : ~Words{};
  const auto upper = __builtin_convertvector(rounded >> 16, Shorts);
  std::memcpy(static_cast<uint16_t*>(target.data) + index, &upper, 2 * count);
}

inline void accumulate(const Accumulate& op) {
  parallel_spans(op.count, [&](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [op](int64_t i, int64_t n) {
      const Floats exact = load(op.sum, i, n) + load(op.term, i, n);
      const Words noise = scramble((static_cast<uint32_t>(i) + lane_numbers()) ^ op.key);
      store(op.sum, i, op.compensated ? exact : round_stochastically(op.sum, exact, noise), n);
      if (op.compensated) store(op.term, i, exact - load(op.sum, i, n), n);
    });
  });
}

inline void optimizer_update(const OptimizerUpdate& op) {
  const bool noisy = op.master.dtype == DType::kBf16 || op.first_moment.dtype == DType::kBf16;
  parallel_spans(op.count, [&](int64_t begin, int64_t end) {
    Positions walk(op.noise, begin);
    for_each_vector(begin, end, [op, noisy, f = op.factors, walk](int64_t i, int64_t n) mutable {
      const Words positions = walk.next();
      const Floats old = load(op.master, i, n);
      const Floats g = f.gradient_scale * load(op.gradient, i, n) + f.coupled_decay * old;
      const Floats old_m = op.first_moment.data != nullptr ? load(op.first_moment, i, n) : Floats{};
      Floats m = f.beta1 * old_m + f.gain1 * g;
      Floats v{};
      Floats direction = f.beta2 * old_m + f.gain2 * g;
      if (f.kind == OptimizerKind::kAdam) {
        v = f.beta2 * load(op.second_moment, i, n) + f.gain2 * g * g;
        direction = m / (sqrt(v) * f.inverse_sqrt_correction2 + f.epsilon);
      } else if (f.kind == OptimizerKind::kLion) {
        direction = direction > 0 ? splat(1) : direction < 0 ? splat(-1) : direction;
      }
      Floats updated = f.keep * old - f.step_size * direction;
      if (noisy) {
        const Words noise = scramble(positions ^ op.noise.key);
        updated = round_stochastically(op.master, updated, noise);
        m = round_stochastically(op.first_moment, m, noise >> 16);
        v = round_stochastically(op.second_moment, v, scramble(noise));
      }
      if (op.first_moment.data != nullptr) store(op.first_moment, i, m, n);
      if (op.second_moment.data != nullptr) store(op.second_moment, i, v, n);
      store(op.master, i, updated, n);
      if (op.weights.data != nullptr) store_weights(op.weights, i, updated, positions, n);
    });
  });
}

inline void sum_squares(const SumSquares& op) {
  // Partial sums are added in a fixed order, so the result does not depend on the thread count.
  constexpr int64_t kPartials = 1024;
  float partials[kPartials];
  for (int64_t first = 0; first < op.count; first += kPartials * kSpan) {
    const int64_t count = smaller(op.count - first, kPartials * kSpan);
    const Array values = advance(op.values, first);
    parallel_spans(count, [&](int64_t begin, int64_t end) {
      Floats sum{};
      for_each_vector(begin, end, [&](int64_t i, int64_t n) {
        const Floats x = load(values, i, n);
        sum += x * x;
      });
      partials[begin / kSpan] = sum_of_lanes(sum);
    });
    for (int64_t span = 0; span * kSpan < count; ++span) *op.total += partials[span];
  }
}

}  // namespace zerotrain::ZEROTRAIN_ISA
