// The fused operations, as plain structs of pointers and sizes. Each has an ATen twin that defines
// it (twins.cpp), a vectorised CPU kernel (cpu/) and a CUDA kernel (cuda/). All compute in fp32,
// whatever their arrays hold. Free of LibTorch.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace zerotrain {

// Contiguous floating-point elements, at any alignment. Null `data` means absent.
struct Array {
  void* data = nullptr;
  DType dtype = DType::kFp32;
  int8_t gpu = -1;  // which GPU holds it; only the twins need to know
};

// One Adam step, with every constant folded on the host:
//   g = gradient_scale * gradient + coupled_decay * p
//   m = beta1 m + (1 - beta1) g
//   v = beta2 v + (1 - beta2) g^2
//   p = keep * p - step_size * m / (sqrt(v) * inverse_sqrt_correction2 + epsilon)
struct AdamFactors {
  float gradient_scale = 1;
  float coupled_decay = 0;
  float keep = 1;
  float beta1 = 0;
  float one_minus_beta1 = 1;
  float beta2 = 0;
  float one_minus_beta2 = 1;
  float step_size = 0;
  float inverse_sqrt_correction2 = 1;
  float epsilon = 0;
};

// Unscales, clips, updates and casts in one pass over memory.
struct AdamUpdate {
  int64_t count = 0;
  Array gradient;
  Array master;
  Array first_moment;
  Array second_moment;
  Array weights;  // receives the new master weights, rounded; may be absent
  AdamFactors factors;
};

// *total += the sum of the squares. Not finite if any element is not.
struct SumSquares {
  int64_t count = 0;
  Array values;
  double* total = nullptr;
};

// The first half of cross-entropy. For each row of logits: the log of the sum of its exponentials,
// and its target's logit. A target outside the columns is on another rank, and gives 0.
struct LogSumExp {
  int64_t rows = 0;
  int64_t columns = 0;
  Array logits;
  const int64_t* targets = nullptr;
  float* log_sums = nullptr;
  float* target_logits = nullptr;
};

// The second half, in place: logits = scale * (exp(logits - log_sum) - one_hot(target)).
struct SoftmaxGradient {
  int64_t rows = 0;
  int64_t columns = 0;
  Array logits;
  const int64_t* targets = nullptr;
  const float* log_sums = nullptr;
  float scale = 1;
};

// One implementation of every operation. A call runs on the stream whose work makes it.
struct Kernels {
  void (*adam_update)(const AdamUpdate&) = nullptr;
  void (*sum_squares)(const SumSquares&) = nullptr;
  void (*log_sum_exp)(const LogSumExp&) = nullptr;
  void (*softmax_gradient)(const SoftmaxGradient&) = nullptr;
};

Kernels twin_kernels();
Kernels cuda_kernels();

// What only CPU ranks need: target = the sum of `sources` in their order, in fp32 (or fp64).
struct OrderedSum {
  int64_t count = 0;
  const Array* sources = nullptr;
  int source_count = 0;
  Array target;  // may be one of the sources
};

struct CpuKernels {
  const char* instruction_set = nullptr;
  Kernels fused;
  void (*ordered_sum)(const OrderedSum&) = nullptr;
};

}  // namespace zerotrain
