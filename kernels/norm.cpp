#include "kernels/norm.h"

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>

namespace zerotrain {

at::Tensor normalize(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                     NormKind kind, double epsilon) {
  if (kind == NormKind::kRms) return at::rms_norm(x, weight.sizes(), weight, epsilon);
  return at::layer_norm(x, weight.sizes(), weight, bias, epsilon);
}

}  // namespace zerotrain
