// Matrices in FP8 with a scale for each row, and their matmul. None of this is differentiable.
#pragma once

#include "device/aten.h"
#include "kernels/fp8/ops.h"

namespace zerotrain {

struct Fp8Rows {
  static Fp8Rows empty(const at::Tensor& beside, int64_t rows, int64_t columns);

  bool defined() const { return codes.defined(); }
  Fp8Output as_output() const;

  at::Tensor codes;   // [rows, columns]
  at::Tensor scales;  // [rows, 1]
};

Fp8Rows to_fp8(const Kernels& kernels, const at::Tensor& matrix);

// The transpose, at one scale for all of it.
Fp8Rows transposed(const Kernels& kernels, const Fp8Rows& x);

// Two operands whose matmul is the sum of the outer products of the rows of `a` and `b`. Only the
// product of two rows' scales matters there, so each operand takes half of its range.
std::pair<Fp8Rows, Fp8Rows> transposed_together(const Kernels& kernels, const Fp8Rows& a,
                                                const Fp8Rows& b);

struct Fp8MatmulOptions {
  at::Tensor bias;
  at::Tensor out;          // receives the result, if it is defined
  bool sums_fast = false;  // lets the tensor cores keep their sums in fewer bits than fp32
};

// Returns a times the transpose of b, in bf16.
at::Tensor fp8_matmul(const Fp8Rows& a, const Fp8Rows& b, const Fp8MatmulOptions& options = {});

}  // namespace zerotrain
