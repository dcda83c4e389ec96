#pragma once

#include "device/aten.h"
#include "kernels/fp8/rows.h"
#include "kernels/kinds.h"

namespace zerotrain {

struct Normalized {
  at::Tensor out;
  // x + addend. Continue the residual stream from this tensor, and backward adds its gradient for
  // free.
  at::Tensor sum;
  at::Tensor kept_sum;  // the values of `sum`, outside autograd and intact until backward
  Fp8Rows fp8;          // `out` again, if it was asked for and the norm's kernel can make it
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

// Normalises each row of x + addend [rows, hidden_size]. `bias` may be undefined.
Normalized add_and_normalize(const Kernels& kernels, const at::Tensor& x, const Addend& addend,
                             const at::Tensor& weight, const at::Tensor& bias,
                             const NormSettings& settings, bool also_in_fp8 = false);

// The norm's weight plus its offset, which is what the kernels multiply by.
at::Tensor with_offset(const at::Tensor& weight, const NormSettings& settings);

// The gradient of a norm's weight or bias, which a kernel sums in slices of the rows first.
class SlicedSum {
 public:
  // `gradient_buffer` is undefined if the gradient is not wanted.
  SlicedSum(at::Tensor gradient_buffer, int64_t slices);

  const at::Tensor& slices() const { return slices_; }
  void add_to_gradient_buffer(const Kernels& kernels) const;

 private:
  at::Tensor gradient_buffer_;
  at::Tensor slices_;
};

}  // namespace zerotrain
