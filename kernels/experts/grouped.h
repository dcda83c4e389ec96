// Grouped matmuls for MoE: the rows are sorted by expert, and each is multiplied by its own
// expert's matrix.
#pragma once

#include "core/slice.h"
#include "kernels/linear.h"
#include "kernels/ops.h"

namespace zerotrain {

// LibTorch's grouped matmul takes sizes that are multiples of this.
constexpr int64_t kGroupedAlignment = 8;

// Which rows each expert has.
class Groups {
 public:
  Groups(const Kernels& kernels, at::Tensor ends, at::Tensor counts)
      : ends_(std::move(ends)),
        counts_(std::move(counts)),
        at_once_(kernels.grouped_matmul),
        add_terms_(kernels.add_expert_terms) {}

  const at::Tensor& counts() const { return counts_; }
  bool are_multiplied_at_once() const { return at_once_; }

  // `matrices` are [experts, in, out].
  at::Tensor matmul_of(const at::Tensor& rows, const at::Tensor& matrices) const;
  // Writes each expert's a^T b to its matrix in `sums`, or adds it there if `adds` is set.
  void weight_gradient_matmul(const at::Tensor& sums, const at::Tensor& a, const at::Tensor& b,
                              bool adds) const;

 private:
  bool takes_at_once(const at::Tensor& matrices) const;
  // Each expert's range of rows. The first call waits for the device.
  const std::vector<Range>& on_host() const;

  at::Tensor ends_;
  at::Tensor counts_;
  bool at_once_;
  void (*add_terms_)(const AddExpertTerms&);
  std::shared_ptr<std::vector<Range>> on_host_ = std::make_shared<std::vector<Range>>();
};

// Like `project`, with a matrix for each expert. An expert with no rows gets a gradient of zero.
at::Tensor project_groups(const ProjectionInput& x, const at::Tensor& weights, WeightLayout layout,
                          const Groups& groups);

// Whether LibTorch's grouped matmul in bf16 agrees with one matmul for each expert.
bool grouped_matmul_is_right(Kernels kernels, at::Device device);

}  // namespace zerotrain
