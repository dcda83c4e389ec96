#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

#include "kernels/array.h"
#include "kernels/self_check.h"

namespace zerotrain {

// Makes a trial's arrays, each inside a larger tensor so that a stray write shows.
class Operands {
 public:
  explicit Operands(const Trial& trial) : trial_(trial) {}

  at::Tensor random(int64_t count, DType dtype, double scale = 1) {
    constexpr int64_t kMargin = 64;
    const int64_t start = kMargin + trial_.misalignment;
    all_.push_back((scale * at::randn({start + count + kMargin}, generator_))
                       .to(trial_.device, scalar_type(dtype)));
    return all_.back().narrow(0, start, count);
  }

  at::Tensor matrix(double scale = 1) {
    return random(trial_.rows * trial_.columns, trial_.dtype, scale);
  }

  // A target column for each row. Some of them are just outside the matrix.
  at::Tensor targets() { return integers(-1, trial_.columns + 1, trial_.rows); }

  at::Tensor integers(int64_t least, int64_t end, int64_t count) {
    return at::randint(least, end, {count}, generator_, at::kLong).to(trial_.device);
  }

  Tensors all() const { return all_; }

  // All arrays converted to fp32, so that results that should be exact are held to fp32's
  // tolerance.
  Tensors all_in_fp32(double scale = 1) const {
    Tensors widened = all_;
    for (at::Tensor& tensor : widened) tensor = tensor.to(at::kFloat) * scale;
    return widened;
  }

 private:
  Trial trial_;
  at::Generator generator_ = at::detail::createCPUGenerator(1);
  Tensors all_;
};

}  // namespace zerotrain
