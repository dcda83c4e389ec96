// Converts between tensors and the plain arrays that kernels take.
#pragma once

#include "device/aten.h"
#include "kernels/ops.h"

namespace zerotrain {

// The tensor must be contiguous, and outlive the array. An undefined tensor gives an absent array.
Array array_of(const at::Tensor& tensor);

// A view of `data`, which lies on the same device as `beside`.
at::Tensor view_of(const void* data, at::ScalarType type, at::IntArrayRef shape, Array beside);

inline at::Tensor view_of(Array array, at::IntArrayRef shape) {
  return view_of(array.data, scalar_type(array.dtype), shape, array);
}

inline bool is_present(Array array) { return array.data != nullptr; }

inline at::Tensor as_fp32(Array array, at::IntArrayRef shape) {
  return view_of(array, shape).to(at::kFloat);
}

}  // namespace zerotrain
