// The sum of the ranks' contributions to a collective.
#pragma once

#include "kernels/cpu/vector.h"

namespace zerotrain::ZEROTRAIN_ISA {

// There is so little work for each element that a branch on the type would be most of it.
template <DType Type>
void ordered_sum_of(const OrderedSum op) {
  constexpr int kVectors = 4;
  constexpr int64_t kAhead = 2048 / size_of(Type);  // most sources are in another core's cache
  const auto source = [&](int s) { return Array{op.sources[s].data, Type}; };
  const Array target{op.target.data, Type};

  int64_t done = 0;
  for (; done + kVectors * kLanes <= op.count; done += kVectors * kLanes) {
    Floats sums[kVectors];
    for (Floats& sum : sums) sum = splat(-0.0F);  // adding to it keeps a zero's sign
    for (int s = 0; s < op.source_count; ++s) {
      for (int v = 0; v < kVectors; ++v) {
        __builtin_prefetch(advance(source(s), done + v * kLanes + kAhead).data);
        sums[v] += load(source(s), done + v * kLanes);
      }
    }
    for (int v = 0; v < kVectors; ++v) store(target, done + v * kLanes, sums[v]);
  }
  for_each_vector(done, op.count, [&](int64_t i, int64_t n) {
    Floats sum = load(source(0), i, n);
    for (int s = 1; s < op.source_count; ++s) sum += load(source(s), i, n);
    store(target, i, sum, n);
  });
}

inline void ordered_sum(const OrderedSum& op) {
  if (op.target.dtype == DType::kBf16) return ordered_sum_of<DType::kBf16>(op);
  if (op.target.dtype == DType::kFp16) return ordered_sum_of<DType::kFp16>(op);
  if (op.target.dtype == DType::kFp32) return ordered_sum_of<DType::kFp32>(op);
  for (int64_t i = 0; i < op.count; ++i) {
    double sum = 0;
    for (int s = 0; s < op.source_count; ++s) sum += static_cast<double*>(op.sources[s].data)[i];
    static_cast<double*>(op.target.data)[i] = sum;
  }
}

}  // namespace zerotrain::ZEROTRAIN_ISA
