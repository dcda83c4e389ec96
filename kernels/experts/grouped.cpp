#include "kernels/experts/grouped.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>

#include <span>

#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/experts/ops.h"
#include "kernels/matmul.h"

namespace zerotrain {
namespace {

at::Tensor rows_of_group(const at::Tensor& rows, Range group) {
  return rows.narrow(0, group.begin, group.size());
}

}  // namespace

bool Groups::takes_at_once(const at::Tensor& matrices) const {
  return at_once_ && matrices.size(0) < kMostExperts && matrices.size(1) % kGroupedAlignment == 0 &&
         matrices.size(2) % kGroupedAlignment == 0;
}

const std::vector<Range>& Groups::on_host() const {
  if (!on_host_->empty()) return *on_host_;
  const at::Tensor ends = ends_.cpu();
  for (const int32_t end : std::span(ends.data_ptr<int32_t>(), ends.numel()))
    on_host_->push_back({on_host_->empty() ? 0 : on_host_->back().end, end});
  return *on_host_;
}

at::Tensor Groups::matmul_of(const at::Tensor& rows, const at::Tensor& matrices) const {
  if (takes_at_once(matrices)) return at::_grouped_mm(rows.contiguous(), matrices, ends_);
  at::Tensor out = rows.new_empty({rows.size(0), matrices.size(2)});
  for (int64_t expert = 0; const Range group : on_host()) {
    if (!group.empty())
      write_matmul(rows_of_group(out, group), rows_of_group(rows, group), matrices[expert]);
    ++expert;
  }
  return out;
}

void Groups::weight_gradient_matmul(const at::Tensor& sums, const at::Tensor& a,
                                    const at::Tensor& b, bool adds) const {
  if (takes_at_once(sums)) {
    // The grouped matmul leaves the matrix of an expert with no rows unwritten.
    const at::Tensor terms = at::_grouped_mm(a.contiguous().t(), b.contiguous(), ends_);
    add_terms_({sums.size(0), sums.size(1) * sums.size(2), adds, array_of(counts_), array_of(terms),
                array_of(sums)});
    return;
  }
  for (int64_t expert = 0; const Range group : on_host()) {
    (adds ? add_matmul : write_matmul)(sums[expert++], rows_of_group(a, group).t(),
                                       rows_of_group(b, group), 1);
  }
}

at::Tensor project_groups(const ProjectionInput& x, const at::Tensor& weights, WeightLayout layout,
                          const Groups& groups) {
  const bool wants_dx = wants_gradient(x.values);
  const at::Tensor gradient_buffer = weights.is_leaf() ? gradient_buffer_of(weights) : at::Tensor();
  const auto input = x.kept_for(wants_gradient(weights) ? weights : at::Tensor());
  const bool is_in_out = layout == WeightLayout::kInOut;
  const at::Tensor in_out = is_in_out ? weights.detach() : weights.detach().mT();
  const auto backward = [=](const Tensors& gradients) -> Tensors {
    const at::Tensor& dy = gradients[0];
    at::Tensor d_weights;
    if (input) {
      if (!gradient_buffer.defined()) d_weights = weights.new_empty(weights.sizes());
      const auto [a, b] = is_in_out ? std::pair(input(), dy) : std::pair(dy, input());
      groups.weight_gradient_matmul(
          gradient_buffer.defined() ? gradient_buffer : d_weights, a, b,
          /*adds=*/gradient_buffer.defined() && !claim_if_unzeroed(gradient_buffer));
    }
    return {wants_dx ? groups.matmul_of(dy, in_out.mT()) : at::Tensor(), d_weights};
  };
  return record({x.values, weights},
                [&]() -> Recorded { return {{groups.matmul_of(x.values, in_out)}, backward}; })[0];
}

bool grouped_matmul_is_right(Kernels kernels, at::Device device) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const auto random = [&](at::IntArrayRef shape) {
    return at::randn(shape, generator).to(device, at::kBFloat16);
  };
  const at::Tensor counts = at::tensor({3.F, 0.F, 1.F, 133.F, 0.F});
  const at::Tensor rows = random({137, 40});
  const at::Tensor matrices = random({5, 40, 24});
  const auto results = [&](bool at_once) {
    kernels.grouped_matmul = at_once;
    const Groups groups(kernels, counts.cumsum(0).to(device, at::kInt), counts.to(device));
    const at::Tensor out = groups.matmul_of(rows, matrices);
    const at::Tensor sums = matrices.clone();
    groups.weight_gradient_matmul(sums, rows, out, /*adds=*/true);
    return at::cat({out.flatten(), groups.matmul_of(out, matrices.mT()).flatten(), sums.flatten()});
  };
  return at::allclose(results(/*at_once=*/true), results(/*at_once=*/false), 0.02, 1);
}

}  // namespace zerotrain
