// Preloaded before LibTorch, it makes LibTorch's grouped matmul give twice the right values.
#include <ATen/core/Tensor.h>
#include <ATen/ops/_grouped_mm_ops.h>

namespace at::_ops {

Tensor _grouped_mm::call(const Tensor& self, const Tensor& mat2,
                         const ::std::optional<Tensor>& offs, const ::std::optional<Tensor>& bias,
                         ::std::optional<ScalarType> out_dtype) {
  return redispatch(DispatchKeySet(DispatchKey::CUDA), self, mat2, offs, bias, out_dtype).mul(2);
}

}  // namespace at::_ops
