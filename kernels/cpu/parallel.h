// Sharing a kernel's work among the rank's OpenMP threads, which are also LibTorch's.
#pragma once

#include "kernels/cpu/vector.h"

namespace zerotrain::ZEROTRAIN_ISA {

// Enough elements to be worth a thread, and few enough that an fp32 sum over them stays accurate.
constexpr int64_t kSpan = 16384;

// Calls body(begin, end) for spans that cover [0, count).
template <class Body>
void parallel_spans(int64_t count, Body body) {
#pragma omp parallel for schedule(static) if (count > kSpan)
  for (int64_t begin = 0; begin < count; begin += kSpan) body(begin, smaller(begin + kSpan, count));
}

template <class Body>
void parallel_rows(int64_t rows, int64_t columns, Body body) {
#pragma omp parallel for schedule(static) if (rows * columns > kSpan)
  for (int64_t row = 0; row < rows; ++row) body(row);
}

}  // namespace zerotrain::ZEROTRAIN_ISA
