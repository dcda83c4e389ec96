#include "kernels/weight_gradient.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/allclose.h>

#include "kernels/autograd.h"
#include "kernels/matmul.h"
#include "kernels/trial_operands.h"

namespace zerotrain {
namespace {

thread_local PassSums* pass_sums = nullptr;

// sum = keep * sum + scale * a b, rounded once. The sum may be in fp32 where the operands are not.
void update_sum(at::Tensor sum, double keep, const at::Tensor& a, const at::Tensor& b,
                double scale) {
  if (sum.dtype() == a.dtype()) {
    sum.addmm_(a, b, keep, scale);
  } else {
    at::addmm_out(sum, sum, a, b, sum.scalar_type(), keep, scale);
  }
}

}  // namespace

PassSums::PassSums(SumScales scales) : scales_(scales) { pass_sums = this; }

PassSums::~PassSums() { pass_sums = nullptr; }

void PassSums::redirect(const at::Tensor& gradient_buffer, const at::Tensor& sum) {
  sums_.push_back({gradient_buffer, sum, scales_.before});
}

bool PassSums::add(const at::Tensor& gradient_buffer, const at::Tensor& a, const at::Tensor& b) {
  const auto sum = std::ranges::find_if(
      sums_, [&](const Sum& one) { return one.gradient_buffer.is_same(gradient_buffer); });
  if (sum == sums_.end()) return false;
  if (a.size(1) == 0) return true;
  const double before = std::exchange(sum->scale, scales_.after);
  update_sum(sum->values, before == 0 ? 0 : scales_.after / before, a, b, scales_.after);
  return true;
}

void PassSums::finish() const {
  for (const Sum& sum : sums_) {
    if (sum.scale == 0) {
      sum.values.zero_();
    } else if (sum.scale != scales_.after) {
      sum.values.mul_(scales_.after / sum.scale);
    }
  }
}

void add_weight_gradient(const at::Tensor& gradient_buffer, const at::Tensor& a,
                         const at::Tensor& b) {
  if (pass_sums != nullptr && pass_sums->add(gradient_buffer, a, b)) return;
  (claim_if_unzeroed(gradient_buffer) ? write_matmul : add_matmul)(gradient_buffer, a, b, 1);
}

// The tolerance is far below bf16's, so a sum that passed through 16 bits shows.
std::optional<std::string> fault_of_pass_sums(at::Device gpu) {
  return fault_in([&]() -> std::optional<std::string> {
    constexpr int64_t kSize = 32;
    Operands operands({gpu, DType::kBf16, kSize, kSize});
    const at::Tensor a = operands.matrix().view({kSize, kSize}).t();
    const at::Tensor b = operands.matrix().view({kSize, kSize});
    const at::Tensor sum = a.new_full({kSize, kSize}, NAN, at::kFloat);
    update_sum(sum, 0, a, b, 1);
    update_sum(sum, 1, a, b, 1);
    const at::Tensor once = a.cpu().to(at::kFloat).mm(b.cpu().to(at::kFloat));
    if (at::allclose(sum.cpu(), 2 * once, 1e-4, 1e-4)) return {};
    return "it gives wrong answers";
  });
}

}  // namespace zerotrain
