#include "kernels/experts/grouped.h"

#include <ATen/ops/_grouped_mm.h>

#include <span>

#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/experts/ops.h"
#include "kernels/matmul.h"

namespace zerotrain {
namespace {

// A matmul of this many multiplications fills a GPU for about 0.2 ms. Launches and the host's wait
// then cost little, and cuBLAS has kernels for more shapes than our one.
constexpr int64_t kLargeMatmul = int64_t{1} << 34;

at::Tensor rows_of_group(const at::Tensor& rows, Range group) {
  return rows.narrow(0, group.begin, group.size());
}

bool is_aligned(const at::Tensor& matrices) {
  return matrices.size(1) % kGroupedAlignment == 0 && matrices.size(2) % kGroupedAlignment == 0 &&
         matrices.storage_offset() % kGroupedAlignment == 0;
}

// A term's tensors as the CUTLASS kernel reads them. They are copies only if they lay otherwise.
class StoredTerm {
 public:
  StoredTerm(const Groups::Term& term, GroupedForm form) {
    if (!term.rows.defined()) return;
    rows_ = term.rows.contiguous();
    matrices_ = (form == GroupedForm::kOutIn ? term.matrices.mT() : term.matrices).contiguous();
  }

  GroupedTerm arrays() const {
    return {rows_.defined() ? rows_.size(1) : 0, array_of(rows_), array_of(matrices_)};
  }

 private:
  at::Tensor rows_;
  at::Tensor matrices_;
};

// Where backward puts the gradient of a stack of matrices: in its gradient buffer, or for one that
// was computed from a parameter, in a new tensor.
class StackGradient {
 public:
  explicit StackGradient(const at::Tensor& stack) {
    if (!wants_gradient(stack)) return;
    shape_ = stack.sizes().vec();
    if (stack.is_leaf()) buffer_ = gradient_buffer_of(stack);
  }

  bool is_wanted() const { return !shape_.empty(); }

  // The gradient is each expert's a^T b. Returns what autograd must still pass on.
  at::Tensor take(const Groups& groups, const at::Tensor& a, const at::Tensor& b) const {
    if (!is_wanted()) return {};
    if (buffer_.defined()) {
      groups.weight_gradient_matmul(buffer_, a, b, /*adds=*/!claim_if_unzeroed(buffer_));
      return {};
    }
    const at::Tensor gradient = a.new_empty(shape_);
    groups.weight_gradient_matmul(gradient, a, b, /*adds=*/false);
    return gradient;
  }

 private:
  Shape shape_;
  at::Tensor buffer_;
};

}  // namespace

GroupedKernel Groups::kernel_for(int64_t rows, const at::Tensor& matrices) const {
  const int64_t experts = matrices.size(0);
  const bool suits = kernel_ == GroupedKernel::kLibTorch
                         ? experts < kMostExperts
                         : rows / experts * (matrices.numel() / experts) < kLargeMatmul;
  return suits && is_aligned(matrices) ? kernel_ : GroupedKernel::kNone;
}

const std::vector<Range>& Groups::on_host() const {
  if (!on_host_->empty()) return *on_host_;
  const at::Tensor ends = ends_.cpu();
  for (const int32_t end : std::span(ends.data_ptr<int32_t>(), ends.numel()))
    on_host_->push_back({on_host_->empty() ? 0 : on_host_->back().end, end});
  return *on_host_;
}

at::Tensor Groups::matmul_of(const Term& term, const Term& low_rank) const {
  const bool is_adapted = low_rank.rows.defined();
  const GroupedKernel kernel = is_adapted && !is_aligned(low_rank.matrices)
                                   ? GroupedKernel::kNone
                                   : kernel_for(term.rows.size(0), term.matrices);
  if (kernel == GroupedKernel::kLibTorch) {
    const at::Tensor out = at::_grouped_mm(term.rows.contiguous(), term.matrices, ends_);
    return is_adapted ? out.add_(matmul_of(low_rank)) : out;
  }
  const at::Tensor out = term.rows.new_empty({term.rows.size(0), term.matrices.size(2)});
  if (kernel == GroupedKernel::kCutlass) {
    const GroupedForm form =
        term.matrices.is_contiguous() ? GroupedForm::kInOut : GroupedForm::kOutIn;
    const StoredTerm first(term, form);
    const StoredTerm second(low_rank, form);
    cutlass_grouped_matmul({form, ends_.numel(), out.size(0), out.size(1),
                            ends_.data_ptr<int32_t>(), first.arrays(), second.arrays(),
                            array_of(out)});
    return out;
  }
  for (int64_t expert = 0; expert < ends_.numel(); ++expert) {
    const Range group = on_host()[expert];
    if (group.empty()) continue;
    const at::Tensor own = rows_of_group(out, group);
    write_matmul(own, rows_of_group(term.rows, group), term.matrices[expert]);
    if (is_adapted) add_matmul(own, rows_of_group(low_rank.rows, group), low_rank.matrices[expert]);
  }
  return out;
}

void Groups::weight_gradient_matmul(const at::Tensor& sums, const at::Tensor& a,
                                    const at::Tensor& b, bool adds) const {
  const GroupedKernel kernel = kernel_for(a.size(0), sums);
  if (kernel == GroupedKernel::kLibTorch) {
    // It cannot be given a target, and leaves the matrix of an expert with no rows unwritten.
    const at::Tensor terms = at::_grouped_mm(a.contiguous().t(), b.contiguous(), ends_);
    add_terms_({sums.size(0), sums.size(1) * sums.size(2), adds, array_of(counts_), array_of(terms),
                array_of(sums)});
  } else if (kernel == GroupedKernel::kCutlass) {
    const StoredTerm term({a, b}, GroupedForm::kWeightGradient);
    cutlass_grouped_matmul({GroupedForm::kWeightGradient,
                            sums.size(0),
                            a.size(0),
                            b.size(1),
                            ends_.data_ptr<int32_t>(),
                            term.arrays(),
                            {},
                            array_of(sums),
                            adds});
  } else {
    for (int64_t expert = 0; const Range group : on_host()) {
      (adds ? add_matmul : write_matmul)(sums[expert++], rows_of_group(a, group).t(),
                                         rows_of_group(b, group), 1);
    }
  }
}

at::Tensor project_groups(const ProjectionInput& x, const GroupedWeights& weights,
                          const Groups& groups, bool unread) {
  const at::Tensor down = weights.adapter.down;
  const at::Tensor up = weights.adapter.up;
  const bool wants_dx = wants_gradient(x.values);
  const StackGradient of_base(weights.base);
  const StackGradient of_down(down);
  const StackGradient of_up(up);
  const auto input =
      x.kept_for(of_base.is_wanted() || of_down.is_wanted() ? weights.base : at::Tensor());
  const bool is_in_out = weights.layout == WeightLayout::kInOut;
  return record({x.values, weights.base, down, up}, [&]() -> Recorded {
    const at::Tensor in_out = is_in_out ? weights.base.detach() : weights.base.detach().mT();
    Groups::Term low_rank;
    if (down.defined())
      low_rank = {groups.matmul_of({x.values, down.detach().mT()}), up.detach().mT()};
    const at::Tensor y = unread ? x.values.new_empty({x.values.size(0), in_out.size(2)})
                                : groups.matmul_of({x.values, in_out}, low_rank);
    return {{y}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor& dy = gradients[0];
              Tensors results(4);
              Groups::Term d_low_rank;
              if (down.defined()) d_low_rank = {groups.matmul_of({dy, up}), down};
              results[3] = of_up.take(groups, dy, low_rank.rows);
              if (input) {
                const at::Tensor rows = input();
                results[1] =
                    is_in_out ? of_base.take(groups, rows, dy) : of_base.take(groups, dy, rows);
                results[2] = of_down.take(groups, d_low_rank.rows, rows);
              }
              if (wants_dx) results[0] = groups.matmul_of({dy, in_out.mT()}, d_low_rank);
              return results;
            }};
  })[0];
}

}  // namespace zerotrain
