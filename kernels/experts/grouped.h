// Products of rows that are sorted by expert, each with its own expert's matrix.
#pragma once

#include "core/slice.h"
#include "kernels/linear.h"
#include "kernels/ops.h"

namespace zerotrain {

// LibTorch's grouped product takes sizes that are multiples of this.
constexpr int64_t kGroupedAlignment = 8;

// Which rows each expert has.
class Groups {
 public:
  Groups(at::Tensor ends, at::Tensor counts, bool at_once)
      : ends_(std::move(ends)), counts_(std::move(counts)), at_once_(at_once) {}

  const at::Tensor& counts() const { return counts_; }
  bool are_multiplied_at_once() const { return at_once_; }

  // `matrices` are [experts, in, out].
  at::Tensor matmul_of(const at::Tensor& rows, const at::Tensor& matrices) const;
  // Each expert's a' b becomes its matrix of `sums`, or is added to that.
  void outer_products(const at::Tensor& sums, const at::Tensor& a, const at::Tensor& b,
                      bool adds) const;

 private:
  bool takes_at_once(const at::Tensor& matrices) const;
  // The first call waits for the device.
  const std::vector<Range>& on_host() const;

  at::Tensor ends_;
  at::Tensor counts_;
  bool at_once_;
  std::shared_ptr<std::vector<Range>> on_host_ = std::make_shared<std::vector<Range>>();
};

// As `project`, with a matrix for each expert. One with no rows has a gradient of zero.
at::Tensor project_groups(const Features& x, const at::Tensor& weights, WeightLayout layout,
                          const Groups& groups);

// Whether LibTorch's grouped product in bf16 agrees with one product for each expert.
bool grouped_matmul_is_right(at::Device device);

}  // namespace zerotrain
