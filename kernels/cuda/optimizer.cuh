// CUDA kernels for gradient accumulation, the gradient norm and the optimizer's update.
#pragma once

#include "kernels/cuda/noise.cuh"
#include "kernels/moment_codes.h"
#include "kernels/weight_rounding.h"

namespace zerotrain::cuda {

__global__ void __launch_bounds__(kThreads, 1) accumulate_kernel(const Accumulate op) {
  for_each_chunk_of_grid(op.count, [&](int64_t i) {
    Chunk sum = load(op.sum, i, op.count) + load(op.term, i, op.count);
    Chunk rest;
    for (int k = 0; k < kChunk; ++k) {
      const float exact = sum[k];
      if (op.compensated) {
        sum[k] = widen(narrow(exact, op.sum.dtype), op.sum.dtype);
      } else {
        sum[k] =
            round_stochastically(op.sum, exact, scramble(static_cast<unsigned>(i + k) ^ op.key));
      }
      rest[k] = exact - sum[k];
    }
    store(op.sum, i, op.count, sum);
    if (op.compensated) store(op.term, i, op.count, rest);
  });
}

inline void accumulate(const Accumulate& op) {
  launch(accumulate_kernel, blocks_for(op.count), kThreads, op);
}

// Calls body(k, position) with the position that each element of a chunk has in its unsharded
// tensor.
template <class Body>
__device__ inline void for_each_position(const RoundingNoise& box, int64_t index, Body body) {
  int64_t in_run = box.first + index;
  int64_t run_start = box.offset;
  if (in_run >= box.run) {
    run_start += in_run / box.run * box.stride;
    in_run %= box.run;
  }
#pragma unroll
  for (int k = 0; k < kChunk; ++k) {
    body(k, static_cast<unsigned>(run_start + in_run));
    if (++in_run == box.run) {
      in_run = 0;
      run_start += box.stride;
    }
  }
}

__device__ inline float rounded_weight(Array target, float exact, unsigned position) {
  const unsigned key =
      (__float_as_uint(exact) >> 16) * kRoundingPeriod + position % kRoundingPeriod;
  const int shift = target.dtype == DType::kBf16 ? kHashShiftBf16 : kHashShiftFp16;
  return round_stochastically(target, exact, key * kFibonacciFactor >> shift);
}

// Updates the moments in place, and returns the new master weights.
__device__ inline Chunk updated(const OptimizerUpdate& op, int64_t i, Chunk& m, Chunk& v) {
  const UpdateFactors& f = op.factors;
  const Chunk gradient = load(op.gradient, i, op.count);
  Chunk p = load(op.master, i, op.count);
  for (int k = 0; k < kChunk; ++k) {
    const float g = f.gradient_scale * gradient[k] + f.coupled_decay * p[k];
    float direction = f.beta2 * m[k] + f.gain2 * g;
    m[k] = f.beta1 * m[k] + f.gain1 * g;
    if (f.kind == OptimizerKind::kAdam) {
      v[k] = f.beta2 * v[k] + f.gain2 * g * g;
      direction = m[k] / (sqrtf(v[k]) * f.inverse_sqrt_correction2 + f.epsilon);
    } else if (f.kind == OptimizerKind::kLion && direction != 0) {
      direction = direction > 0 ? 1 : -1;
    }
    p[k] = f.keep * p[k] - f.step_size * direction;
  }
  return p;
}

__device__ inline void store_master(const OptimizerUpdate& op, int64_t i, Chunk p) {
  store(op.master, i, op.count, p);
  if (op.weights.data == nullptr) return;
  for_each_position(op.noise, i, [&](int k, unsigned position) {
    p[k] = rounded_weight(op.weights, p[k], position);
  });
  store(op.weights, i, op.count, p);
}

__global__ void __launch_bounds__(kThreads, 3) optimizer_update_kernel(const OptimizerUpdate op) {
  for_each_chunk_of_grid(op.count, [&](int64_t i) {
    Chunk m = op.first_moment.data != nullptr ? load(op.first_moment, i, op.count) : Chunk{};
    Chunk v = op.second_moment.data != nullptr ? load(op.second_moment, i, op.count) : Chunk{};
    Chunk p = updated(op, i, m, v);
    if (op.master.dtype == DType::kBf16 || op.first_moment.dtype == DType::kBf16) {
      for_each_position(op.noise, i, [&](int k, unsigned position) {
        const unsigned noise = scramble(position ^ op.noise.key);
        p[k] = round_stochastically(op.master, p[k], noise);
        m[k] = round_stochastically(op.first_moment, m[k], noise >> 16);
        v[k] = round_stochastically(op.second_moment, v[k], scramble(noise));
      });
    }
    if (op.first_moment.data != nullptr) store(op.first_moment, i, op.count, m);
    if (op.second_moment.data != nullptr) store(op.second_moment, i, op.count, v);
    store_master(op, i, p);
  });
}

// A team takes one block of the 8-bit moments.
using MomentTeam = Team<kMomentBlock / kChunk>;
constexpr int kOwnMomentChunks = kMomentBlock / MomentTeam::kSpan;

// This thread's values of its team's block. They are zeros if the moment is absent.
template <Moment Kind>
class DecodedBlock {
  using Codec = MomentCodec<Kind>;

 public:
  __device__ DecodedBlock(Array words, bool exists)
      : block_(words.data != nullptr && exists
                   ? static_cast<MomentBlock*>(words.data) + MomentTeam::item()
                   : nullptr) {
    if (block_ == nullptr) return;
    for_each_four([&](int c, int k, const unsigned& four) {
      for (int b = 0; b < 4; ++b)
        values_[c][k + b] =
            Codec::value_of(static_cast<float>(four >> 8 * b & 0xFF), block_->scale);
    });
  }

  __device__ Chunk& operator[](int chunk) { return values_[chunk]; }

  __device__ void encode(const unsigned (&noise)[kOwnMomentChunks][kChunk]) const {
    float most = kLeastMomentScale;
    for (const Chunk& chunk : values_) {
      for (int k = 0; k < kChunk; ++k) most = fmaxf(most, fabsf(chunk[k]));
    }
    const float scale = MomentTeam::max(most);
    if (block_ == nullptr) return;
    if (MomentTeam::offset() == 0) block_->scale = scale;
    const float inverse = 1 / scale;
    for_each_four([&](int c, int k, unsigned& four) {
      unsigned codes = 0;
      for (int b = 0; b < 4; ++b) {
        const auto own_noise = static_cast<float>(Codec::noise_of(noise[c][k + b]));
        const float code =
            Codec::code_of(values_[c][k + b], inverse, own_noise, [](float x) { return sqrtf(x); });
        codes |= static_cast<unsigned>(code) << 8 * b;
      }
      four = codes;
    });
  }

 private:
  // A block is aligned only to four bytes, so its codes are moved in fours.
  template <class Body>
  __device__ void for_each_four(Body body) const {
    for (int c = 0; c < kOwnMomentChunks; ++c) {
      uint8_t* const codes = block_->codes + MomentTeam::offset() + c * MomentTeam::kSpan;
#pragma unroll
      for (int k = 0; k < kChunk; k += 4) body(c, k, *reinterpret_cast<unsigned*>(codes + k));
    }
  }

  MomentBlock* block_;
  Chunk values_[kOwnMomentChunks] = {};
};

__global__ void __launch_bounds__(kThreads, 3) update_in_8_bits_kernel(const OptimizerUpdate op) {
  const int64_t first = MomentTeam::item() * kMomentBlock;
  DecodedBlock<Moment::kFirst> m(op.first_moment, first < op.count);
  DecodedBlock<Moment::kSecond> v(op.second_moment, first < op.count);
  unsigned noise[kOwnMomentChunks][kChunk] = {};
  for (int c = 0; c < kOwnMomentChunks; ++c) {
    const int64_t i = first + MomentTeam::offset() + c * MomentTeam::kSpan;
    if (i >= op.count) break;
    Chunk p = updated(op, i, m[c], v[c]);
    for_each_position(op.noise, i, [&](int k, unsigned position) {
      noise[c][k] = scramble(position ^ op.noise.key);
    });
    if (op.master.dtype == DType::kBf16) {
      for (int k = 0; k < kChunk; ++k) p[k] = round_stochastically(op.master, p[k], noise[c][k]);
    }
    store_master(op, i, p);
  }
  m.encode(noise);
  v.encode(noise);
}

inline void update_in_8_bits(const OptimizerUpdate& op) {
  const int64_t blocks = (op.count + kMomentBlock - 1) / kMomentBlock;
  launch(update_in_8_bits_kernel, MomentTeam::blocks_for(blocks), kThreads, op);
}

inline void optimizer_update(const OptimizerUpdate& op) {
  if (op.has_8bit_moments) return update_in_8_bits(op);
  launch(optimizer_update_kernel, blocks_for(op.count), kThreads, op);
}

__global__ void __launch_bounds__(kThreads) sum_squares_kernel(const SumSquares op) {
  float sum = 0;
  for_each_chunk_of_grid(op.count, [&](int64_t i) {
    const Chunk x = load(op.values, i, op.count);
    for (int k = 0; k < kChunk; ++k) sum += x[k] * x[k];
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) atomicAdd(op.total, static_cast<double>(sum));
}

inline void sum_squares(const SumSquares& op) {
  launch(sum_squares_kernel, blocks_for(op.count), kThreads, op);
}

}  // namespace zerotrain::cuda
