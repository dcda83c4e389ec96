#include "kernels/array.h"

#include <ATen/ops/from_blob.h>

#include "core/error.h"

namespace zerotrain {

Array array_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  ZEROTRAIN_ASSERT(tensor.is_contiguous());
  return {tensor.data_ptr(), dtype_of(tensor),
          tensor.is_cpu() ? int8_t{-1} : tensor.device().index()};
}

at::Tensor view_of(const void* data, at::ScalarType type, at::IntArrayRef shape, Array beside) {
  const at::Device device =
      beside.gpu < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, beside.gpu);
  return at::for_blob(const_cast<void*>(data), shape)
      .options(at::TensorOptions(type).device(device))
      .target_device(device)
      .make_tensor();
}

}  // namespace zerotrain
