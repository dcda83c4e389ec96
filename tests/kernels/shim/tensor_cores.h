// The tensor cores' part of kernels/cuda/platform.cuh, on the host, by the layouts in NVIDIA's PTX
// manual. Include it after defining threadIdx and kWarp, which is 32 or 1.
#pragma once

#include <cstring>
#include <memory>

#include "tests/kernels/shim/intrinsics.h"

namespace zerotrain::cuda {

constexpr bool kCompiledForTensorCores = true;
inline bool has_bf16_tensor_cores() { return true; }

// It starts as NaNs, so that reading what nobody wrote shows.
template <class Layout>
Layout& shared_memory() {
  thread_local const std::unique_ptr<Layout> kMemory = [] {
    auto memory = std::make_unique<Layout>();
    std::memset(static_cast<void*>(memory.get()), 0xFF, sizeof(Layout));
    return memory;
  }();
  return *kMemory;
}

inline void copy_async(void* shared, const void* global, bool exists) {
  exists ? std::memcpy(shared, global, 16) : std::memset(shared, 0, 16);
}

inline void wait_for_copies() {}

inline unsigned pair_of_bf16(float low, float high) {
  return c10::BFloat16(low).x | unsigned{c10::BFloat16(high).x} << 16;
}

// Each thread holds its whole warp's operand, so the threads need not exchange anything.
struct Fragment {
  float by_depth[16][16];
};

template <bool TransposesQuarters, class RowOfLane>
Fragment load_fragment(RowOfLane row_of) {
  Fragment fragment;
  for (unsigned lane = 0; lane < 32; ++lane) {
    const uint16_t* row = row_of(lane);
    const unsigned outer = lane / 8 % 2 * 8;
    const unsigned depth = lane / 16 * 8;
    for (unsigned i = 0; i < 8; ++i) {
      (TransposesQuarters ? fragment.by_depth[depth + lane % 8][outer + i]
                          : fragment.by_depth[depth + i][outer + lane % 8]) =
          __uint_as_float(unsigned{row[i]} << 16);
    }
  }
  return fragment;
}

template <int Rows, int Columns>
void multiply_fragments(const Fragment& a, const Fragment& b, float (&sums)[Rows][Columns], int row,
                        int column) {
  constexpr bool kAlone = kWarp == 1;
  constexpr int kOwnColumns = kAlone ? 16 : 4;
  const unsigned lane = threadIdx.x % kWarp;
  for (int r = 0; r < (kAlone ? 16 : 2); ++r) {
    float terms[kOwnColumns] = {};
    for (int depth = 0; depth < 16; ++depth) {
      const float left = a.by_depth[depth][kAlone ? r : lane / 4 + 8 * r];
      for (int c = 0; c < kOwnColumns; ++c)
        terms[c] += left * b.by_depth[depth][kAlone ? c : lane % 4 * 2 + c / 2 * 8 + c % 2];
    }
    for (int c = 0; c < kOwnColumns; ++c) sums[row + r][column + c] += terms[c];
  }
}

}  // namespace zerotrain::cuda
