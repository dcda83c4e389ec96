#pragma once

#include "device/aten.h"
#include "kernels/kinds.h"

namespace zerotrain {

struct Kernels;

struct Normalized {
  at::Tensor out;
  // x + addend. Carry the residual stream on from this, and backward adds its gradient for free.
  at::Tensor sum;
  at::Tensor kept_sum;  // the same values, outside autograd, and there until backward
};

struct NormSettings {
  NormKind kind = NormKind::kRms;
  double epsilon = 0;
  double weight_offset = 0;  // added to the weight, in fp32
};

struct Addend {
  at::Tensor term;       // may be undefined
  bool own_sum = false;  // whether the caller may overwrite `Normalized::sum`
};

// Normalises each row of x + addend [rows, width]. `bias` may be undefined.
Normalized add_and_normalize(const Kernels& kernels, const at::Tensor& x, const Addend& addend,
                             const at::Tensor& weight, const at::Tensor& bias,
                             const NormSettings& settings);

// What the kernels multiply by.
at::Tensor with_offset(const at::Tensor& weight, const NormSettings& settings);

// The gradient of a norm's weight or bias, which a kernel sums in slices of the rows first.
class SlicedSum {
 public:
  // `sink` is undefined if the gradient is not wanted.
  SlicedSum(at::Tensor sink, int64_t slices);

  const at::Tensor& slices() const { return slices_; }
  void add_to_sink(const Kernels& kernels) const;

 private:
  at::Tensor sink_;
  at::Tensor slices_;
};

}  // namespace zerotrain
