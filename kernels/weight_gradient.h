// A projection's weight gradient goes to its gradient buffer, or is added by its matmul straight to
// the sum over a step's passes. That saves writing the gradient, and a kernel that adds it.
#pragma once

#include <optional>
#include <string>

#include "device/aten.h"

namespace zerotrain {

// A sum over passes is stored as a multiple of its value: `before` this pass, and `after` it. The
// first pass has 0 before it, and the last has 1 after it.
//
// A matmul rounds to nearest, so a bf16 sum would lose every term that is small beside it. A random
// multiple for each pass moves the sum to a random place between two bf16 numbers. Its rounding
// then has no bias, and half the variance of stochastic rounding.
struct SumScales {
  double before = 0;
  double after = 1;
};

// Sends some weights' gradients to their sums, on this thread and for this object's lifetime.
class PassSums {
 public:
  explicit PassSums(SumScales scales);
  PassSums(const PassSums&) = delete;
  PassSums& operator=(const PassSums&) = delete;
  ~PassSums();

  void redirect(const at::Tensor& gradient_buffer, const at::Tensor& sum);
  // Adds a b to the buffer's sum. Returns false if the buffer has none.
  bool add(const at::Tensor& gradient_buffer, const at::Tensor& a, const at::Tensor& b);
  // Brings the sums that got no term to their new scale.
  void finish() const;

 private:
  struct Sum {
    at::Tensor gradient_buffer;
    at::Tensor values;
    double scale;
  };

  SumScales scales_;
  std::vector<Sum> sums_;
};

// Adds a b to a weight's gradient, wherever that goes.
void add_weight_gradient(const at::Tensor& gradient_buffer, const at::Tensor& a,
                         const at::Tensor& b);

// Why this GPU's matmuls cannot add to such sums; nothing if they can.
std::optional<std::string> fault_of_pass_sums(at::Device gpu);

}  // namespace zerotrain
