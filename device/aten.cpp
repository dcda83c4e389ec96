#include "device/aten.h"

#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>

#include <array>
#include <cstring>

#include "core/error.h"

namespace zerotrain {
namespace {

// LibTorch's types, in the order of DType.
constexpr std::array kScalarTypes = {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble};

}  // namespace

at::ScalarType scalar_type(DType dtype) { return kScalarTypes.at(static_cast<size_t>(dtype)); }

DType dtype_of(const at::Tensor& tensor) {
  const auto* found = std::ranges::find(kScalarTypes, tensor.scalar_type());
  if (found == kScalarTypes.end()) {
    throw Error("expected a floating-point tensor, got {}", c10::toString(tensor.scalar_type()));
  }
  return static_cast<DType>(found - kScalarTypes.begin());
}

at::Tensor sent_to(at::Device device, const at::Tensor& tensor) {
  const bool uploads = tensor.is_cpu() && !device.is_cpu() && tensor.numel() > 0;
  return (uploads ? tensor.pin_memory() : tensor)
      .to(device, tensor.scalar_type(), /*non_blocking=*/!device.is_cpu());
}

at::Tensor random_state(at::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_random_state(at::Device device, const at::Tensor& state) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

BorrowedGenerator::BorrowedGenerator(at::Device device, uint64_t seed)
    : device_(device), before_(random_state(device)) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

at::Tensor host_view(void* data, int64_t count, DType dtype) {
  return at::from_blob(data, {count}, scalar_type(dtype));
}

void convert(const void* source, DType source_dtype, void* target, DType target_dtype,
             int64_t count) {
  if (source_dtype == target_dtype) {
    std::memcpy(target, source, count * size_of(source_dtype));
  } else {
    host_view(target, count, target_dtype)
        .copy_(host_view(const_cast<void*>(source), count, source_dtype));
  }
}

}  // namespace zerotrain
