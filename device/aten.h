// The bridge between our plain types and LibTorch's.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/dtype.h"

namespace zerotrain {

using Tensors = std::vector<at::Tensor>;

at::ScalarType scalar_type(DType dtype);
DType dtype_of(const at::Tensor& tensor);

// Copies a tensor to `device` on the current stream. An upload goes through pinned memory, since a
// copy from pageable memory may make the host wait.
at::Tensor sent_to(at::Device device, const at::Tensor& tensor);

// The state of a device's default random generator, which dropout draws from.
at::Tensor random_state(at::Device device);
void set_random_state(at::Device device, const at::Tensor& state);

// Seeds a device's default generator for the length of a scope. Afterwards the program's own random
// numbers go on as if none had been drawn.
class BorrowedGenerator {
 public:
  BorrowedGenerator(at::Device device, uint64_t seed);
  BorrowedGenerator(const BorrowedGenerator&) = delete;
  BorrowedGenerator& operator=(const BorrowedGenerator&) = delete;
  ~BorrowedGenerator() { set_random_state(device_, before_); }

 private:
  at::Device device_;
  at::Tensor before_;
};

// A one-dimensional view of host memory that the caller keeps alive.
at::Tensor host_view(void* data, int64_t count, DType dtype);

// Copies `count` elements between host arrays, rounding to nearest if the types differ.
void convert(const void* source, DType source_dtype, void* target, DType target_dtype,
             int64_t count);

}  // namespace zerotrain
