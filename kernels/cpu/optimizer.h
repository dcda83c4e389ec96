// CPU kernels for gradient accumulation, the gradient norm and the optimizer's update.
#pragma once

#include "kernels/cpu/noise.h"
#include "kernels/moment_codes.h"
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

// Updates the moments in place, and returns the new master weights.
[[gnu::always_inline]] inline Floats updated(const OptimizerUpdate& op, int64_t i, int64_t n,
                                             Floats& m, Floats& v) {
  const UpdateFactors& f = op.factors;
  const Floats old = load(op.master, i, n);
  const Floats g = f.gradient_scale * load(op.gradient, i, n) + f.coupled_decay * old;
  Floats direction = f.beta2 * m + f.gain2 * g;
  m = f.beta1 * m + f.gain1 * g;
  if (f.kind == OptimizerKind::kAdam) {
    v = f.beta2 * v + f.gain2 * g * g;
    direction = m / (sqrt(v) * f.inverse_sqrt_correction2 + f.epsilon);
  } else if (f.kind == OptimizerKind::kLion) {
    direction = direction > 0 ? splat(1) : direction < 0 ? splat(-1) : direction;
  }
  return f.keep * old - f.step_size * direction;
}

[[gnu::always_inline]] inline void store_master(const OptimizerUpdate& op, int64_t i, int64_t n,
                                                Floats master, Words positions) {
  if (op.master.dtype == DType::kBf16)
    master = round_stochastically(op.master, master, scramble(positions ^ op.noise.key));
  store(op.master, i, master, n);
  if (op.weights.data != nullptr) store_weights(op.weights, i, master, positions, n);
}

inline void update_span(const OptimizerUpdate& op, int64_t begin, int64_t end) {
  for_each_vector(
      begin, end, [op, walk = Positions(op.noise, begin)](int64_t i, int64_t n) mutable {
        const Words positions = walk.next();
        Floats m = op.first_moment.data != nullptr ? load(op.first_moment, i, n) : Floats{};
        Floats v = op.second_moment.data != nullptr ? load(op.second_moment, i, n) : Floats{};
        store_master(op, i, n, updated(op, i, n, m, v), positions);
        if (op.first_moment.dtype == DType::kBf16) {
          const Words noise = scramble(positions ^ op.noise.key);
          m = round_stochastically(op.first_moment, m, noise >> 16);
          v = round_stochastically(op.second_moment, v, scramble(noise));
        }
        if (op.first_moment.data != nullptr) store(op.first_moment, i, m, n);
        if (op.second_moment.data != nullptr) store(op.second_moment, i, v, n);
      });
}

// Several blocks go through each stage together, so that their chains of square roots overlap.
constexpr int64_t kDecodedValues = 8 * kMomentBlock;
constexpr int64_t kVectorsInABlock = kMomentBlock / kLanes;
using DecodedNoise = Words[kDecodedValues / kLanes];

// The values of an 8-bit moment from `begin` to `end`. They are zeros if the moment is absent.
template <Moment Kind>
class DecodedBlocks {
  using Codec = MomentCodec<Kind>;

 public:
  DecodedBlocks(Array words, int64_t begin, int64_t end) {
    if (words.data == nullptr) {
      for (Floats& vector : values_) vector = Floats{};
      return;
    }
    blocks_ = static_cast<MomentBlock*>(words.data) + begin / kMomentBlock;
    count_ = (end - begin + kMomentBlock - 1) / kMomentBlock;
    for_each([&](int64_t block, uint8_t* codes, int64_t j) {
      values_[j] = Codec::value_of(from_bytes(codes), blocks_[block].scale);
    });
  }

  Floats& operator[](int64_t vector) { return values_[vector]; }

  void encode(const DecodedNoise& noise) const {
    float inverses[kDecodedValues / kMomentBlock];
    for (int64_t block = 0; block < count_; ++block) {
      Floats most = splat(kLeastMomentScale);
      for (int64_t j = 0; j < kVectorsInABlock; ++j)
        most = larger(Codec::magnitude(values_[block * kVectorsInABlock + j]), most);
      blocks_[block].scale = max_of_lanes(most);
      inverses[block] = 1 / blocks_[block].scale;
    }
    for_each([&](int64_t block, uint8_t* codes, int64_t j) {
      store_bytes(codes,
                  Codec::code_of(values_[j], inverses[block], to_floats(Codec::noise_of(noise[j])),
                                 [](Floats x) { return sqrt(x); }));
    });
  }

 private:
  // Calls body(block, codes, vector).
  template <class Body>
  void for_each(Body body) const {
    MomentBlock* const blocks = blocks_;  // or each store of a byte would make it be read again
    for (int64_t block = 0, count = count_; block < count; ++block) {
      for (int64_t j = 0; j < kVectorsInABlock; ++j)
        body(block, blocks[block].codes + j * kLanes, block * kVectorsInABlock + j);
    }
  }

  MomentBlock* blocks_ = nullptr;
  int64_t count_ = 0;
  Floats values_[kDecodedValues / kLanes];
};

[[gnu::flatten]] inline void update_span_in_8_bits(const OptimizerUpdate& given, int64_t begin,
                                                   int64_t end) {
  const OptimizerUpdate op = given;
  Positions walk(op.noise, begin);
  DecodedNoise noise = {};
  for (int64_t first = begin; first < end; first += kDecodedValues) {
    const int64_t last = smaller(first + kDecodedValues, end);
    DecodedBlocks<Moment::kFirst> m(op.first_moment, first, last);
    DecodedBlocks<Moment::kSecond> v(op.second_moment, first, last);
    for_each_vector(first, last, [&](int64_t i, int64_t n) {
      const int64_t j = (i - first) / kLanes;
      const Words positions = walk.next();
      store_master(op, i, n, updated(op, i, n, m[j], v[j]), positions);
      noise[j] = scramble(positions ^ op.noise.key);
    });
    m.encode(noise);
    v.encode(noise);
  }
}

inline void optimizer_update(const OptimizerUpdate& op) {
  static_assert(kSpan % kMomentBlock == 0);
  parallel_spans(op.count, [&](int64_t begin, int64_t end) {
    op.has_8bit_moments ? update_span_in_8_bits(op, begin, end) : update_span(op, begin, end);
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
