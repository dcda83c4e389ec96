#include "kernels/experts/grouped_check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/tensor.h>

#include <map>

#include "core/error.h"
#include "kernels/experts/grouped.h"

namespace zerotrain {
namespace {

// The operands are -1, 0 or 1, so every sum is a small integer, and exact in any order.
std::map<std::string, at::Tensor> grouped_results(const Kernels& kernels, at::Device device,
                                                  DType dtype, const GroupedTrial& trial) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const auto random = [&](at::IntArrayRef shape) {
    return at::randint(-1, 2, shape, generator, at::kFloat).to(device, scalar_type(dtype));
  };
  const at::Tensor counts = at::tensor(at::ArrayRef(trial.counts));
  const Groups groups(kernels, counts.cumsum(0).to(device, at::kInt),
                      counts.to(device, at::kFloat));
  const int64_t experts = counts.numel();
  const auto rows = counts.sum().item<int64_t>();
  const at::Tensor x = random({rows, trial.inputs});
  const at::Tensor dy = random({rows, trial.outputs});
  const at::Tensor reduced = random({rows, kGroupedAlignment});
  const at::Tensor weights = random({experts, trial.outputs, trial.inputs});
  const at::Tensor down = random({experts, kGroupedAlignment, trial.inputs});
  const at::Tensor up = random({experts, trial.outputs, kGroupedAlignment});
  const auto gradient = [&](const at::Tensor& sums, const at::Tensor& left, bool adds) {
    groups.weight_gradient_matmul(sums, left, x, adds);
    return sums;
  };
  return {{"result", groups.matmul_of({x, weights.mT()}, {reduced, up.mT()})},
          {"input gradient", groups.matmul_of({dy, weights}, {reduced, down})},
          {"adapter's result", groups.matmul_of({x, down.mT()})},
          {"weight gradient", gradient(weights.clone(), dy, /*adds=*/true)},
          {"adapter's gradient", gradient(at::full_like(down, NAN), reduced, /*adds=*/false)}};
}

}  // namespace

std::optional<std::string> fault_in_grouped_matmul(GroupedKernel kernel, Kernels kernels,
                                                   at::Device device, DType dtype,
                                                   const GroupedTrial& trial) {
  kernels.grouped_matmul = GroupedKernel::kNone;
  const auto expected = grouped_results(kernels, device, dtype, trial);
  kernels.grouped_matmul = kernel;
  try {
    for (const auto& [name, actual] : grouped_results(kernels, device, dtype, trial)) {
      if (!actual.cpu().equal(expected.at(name).cpu())) return "it gives a wrong " + name;
    }
  } catch (const Error& error) {
    return error.what();  // for example, the driver is too old to compile the kernel for this GPU
  }
  return std::nullopt;
}

}  // namespace zerotrain
