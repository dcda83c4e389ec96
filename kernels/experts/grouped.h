// Grouped matmuls for MoE: the rows are sorted by expert, and each is multiplied by its own
// expert's matrix.
#pragma once

#include "core/slice.h"
#include "kernels/experts/grouped_matmul.h"
#include "kernels/linear.h"

namespace zerotrain {

// Which rows each expert has.
class Groups {
 public:
  struct Term {
    at::Tensor rows;
    at::Tensor matrices;  // [experts, in, out]; contiguous, or the transpose of that
  };

  Groups(const Kernels& kernels, at::Tensor ends, at::Tensor counts)
      : ends_(std::move(ends)),
        counts_(std::move(counts)),
        kernel_(kernels.grouped_matmul),
        add_terms_(kernels.add_expert_terms) {}

  const at::Tensor& counts() const { return counts_; }
  bool are_multiplied_at_once() const { return kernel_ != GroupedKernel::kNone; }

  // Returns the sum of the terms' matmuls. The second term may be empty.
  at::Tensor matmul_of(const Term& term, const Term& low_rank = {}) const;
  // Writes each expert's a^T b to its matrix in `sums`, or adds it there if `adds` is set.
  void weight_gradient_matmul(const at::Tensor& sums, const at::Tensor& a, const at::Tensor& b,
                              bool adds) const;

 private:
  GroupedKernel kernel_for(int64_t rows, const at::Tensor& matrices) const;
  // Each expert's range of rows. The first call waits for the device.
  const std::vector<Range>& on_host() const;

  at::Tensor ends_;
  at::Tensor counts_;
  GroupedKernel kernel_;
  void (*add_terms_)(const AddExpertTerms&);
  std::shared_ptr<std::vector<Range>> on_host_ = std::make_shared<std::vector<Range>>();
};

// LoRA's matrices for each expert. Both are undefined if there is no adapter.
struct GroupedAdapter {
  at::Tensor down;  // [experts, rank, in]
  at::Tensor up;    // [experts, out, rank], with the adapter's scale in it
};

struct GroupedWeights {
  at::Tensor base;
  WeightLayout layout = WeightLayout::kOutIn;
  GroupedAdapter adapter;
};

// Like `project`, with a matrix for each expert. An expert with no rows gets a gradient of zero. If
// the result is `unread`, only backward is wanted, and the result's values are undefined.
at::Tensor project_groups(const ProjectionInput& x, const GroupedWeights& weights,
                          const Groups& groups, bool unread);

}  // namespace zerotrain
