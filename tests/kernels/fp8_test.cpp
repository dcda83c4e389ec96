// The FP8 kernels, which have no CPU form: on a GPU, or else their source on the host.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include "core/file.h"
#include "kernels/fp8/reference_ops.h"
#include "kernels/fp8/rows.h"
#include "kernels/kernels.h"
#include "tests/kernels/shim/scheduler.h"

namespace zerotrain {
namespace {

class Fp8 : public testing::Test {
 protected:
  void SetUp() override {
    if (environment("ZEROTRAIN_TEST_DEVICE") != "cuda") return;
    gpu_ = make_cuda_device(0, std::make_shared<Cancellation>());
    device_ = gpu_->aten();
    kernels_ = cuda_kernels();
  }

  Fp8Rows quantized(const at::Tensor& x) const {
    return to_fp8(kernels_, x.to(device_, at::kBFloat16));
  }

  static at::Tensor values_of(const Fp8Rows& x) {
    return x.codes.cpu().to(at::kFloat) * x.scales.cpu();
  }

  std::unique_ptr<Device> gpu_;
  at::Device device_ = at::kCPU;
  Kernels kernels_ = shim::cuda_kernels_on_host();
};

TEST_F(Fp8, KernelsEqualTheirReferencesAtStartUpsSizesAndRealOnes) {
  for (const KernelCheck& check : fp8_kernel_checks()) {
    std::vector<Trial> trials = start_up_trials(check, device_);
    for (const auto& [rows, columns] : {std::pair(1, 16), {70, 1536}, {16, 4096}, {5, 14336}})
      trials.push_back({device_, DType::kBf16, rows, columns});
    for (const Trial& trial : trials)
      ASSERT_EQ(difference_from_reference(check, kernels_, trial), std::nullopt) << check.name;
  }
}

// Each number of bf16 that fits the format, and zeros in place of the others.
TEST_F(Fp8, EveryNumberRoundsAsInLibTorch) {
  const at::Tensor all = at::arange(-32768, 32768, at::kShort).view(at::kBFloat16).unsqueeze(0);
  const at::Tensor fitting = all.masked_fill(~(all.abs() <= kGreatestFp8), 0);
  const Fp8Rows row = quantized(fitting);
  EXPECT_EQ(row.scales.item<float>(), 1);
  EXPECT_TRUE(
      row.codes.cpu().view(at::kByte).equal(fitting.to(at::kFloat8_e4m3fn).view(at::kByte)));
}

// Otherwise a step that has diverged would not be skipped.
TEST_F(Fp8, ANumberThatIsNotFiniteIsPassedOn) {
  for (const float poison : {NAN, -INFINITY}) {
    const at::Tensor x = at::ones({3, 32});
    x[1][20] = poison;
    const Fp8Rows rows = quantized(x);
    EXPECT_TRUE(values_of(rows)[0].equal(x[0]));
    EXPECT_FALSE(values_of(rows)[1].isfinite().any().item<bool>());
    const Fp8Rows other = transposed_together(kernels_, rows, quantized(at::ones({3, 16}))).second;
    EXPECT_FALSE(values_of(other).isfinite().any().item<bool>());
  }
}

// A token with huge activations often has a tiny gradient. One scale for each operand would lose
// the other tokens' activations.
TEST_F(Fp8, TransposingTogetherKeepsRowsOfVeryDifferentSizes) {
  const at::Tensor sizes = at::ones({37, 1});
  sizes[5] = 0x1p30;
  const Fp8Rows a = quantized(at::randn({37, 48}) * sizes);
  const Fp8Rows b = quantized(at::randn({37, 32}) / sizes);
  const auto [left, right] = transposed_together(kernels_, a, b);
  const at::Tensor exact = values_of(a).t().mm(values_of(b));
  const at::Tensor error = values_of(left).mm(values_of(right).t()) - exact;
  EXPECT_LT((error.norm() / exact.norm()).item<double>(), 1e-3);
}

}  // namespace
}  // namespace zerotrain
