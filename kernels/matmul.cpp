#include "kernels/matmul.h"

#include <ATen/ops/addmm.h>

#include "core/error.h"
#include "kernels/array.h"
#include "kernels/kernels.h"

namespace zerotrain {
namespace {

using MatmulKernel = void (*)(const Matmul&);

// Our own matmul kernel, or null where LibTorch's is faster: on a GPU, with Intel's AMX, and in
// fp32 on a CPU that we have no vector code for.
MatmulKernel own_matmul_for(const at::Tensor& operand) {
  static const CpuKernels kBest = best_cpu_kernels();
  if (!operand.is_cpu() || dtype_of(operand) == DType::kFp64) return nullptr;
#ifdef __x86_64__
  if (dtype_of(operand) == DType::kBf16 && __builtin_cpu_supports("amx-bf16")) return nullptr;
#else
  if (dtype_of(operand) == DType::kFp32) return nullptr;
#endif
  return kBest.matmul;
}

at::Tensor with_a_unit_stride(const at::Tensor& matrix) {
  return matrix.stride(0) == 1 || matrix.stride(1) == 1
             ? matrix
             : matrix.clone(at::MemoryFormat::Contiguous);
}

void multiply_into(MatmulKernel kernel, const at::Tensor& out, const at::Tensor& a,
                   const at::Tensor& b, const at::Tensor& bias, bool accumulate) {
  ZEROTRAIN_ASSERT(a.size(1) == b.size(0) && a.dtype() == b.dtype());
  if (out.numel() == 0) return;
  const at::Tensor left = with_a_unit_stride(a);
  const at::Tensor right = with_a_unit_stride(b);
  const auto start_of = [](const at::Tensor& matrix) {
    return Array{matrix.data_ptr(), dtype_of(matrix)};
  };
  kernel({.rows = a.size(0),
          .columns = b.size(1),
          .depth = a.size(1),
          .left = {start_of(left), left.stride(0), left.stride(1)},
          .right = {start_of(right), right.stride(1), right.stride(0)},
          .bias = array_of(bias),
          .out = start_of(out),
          .out_stride = out.stride(0),
          .accumulate = accumulate});
}

void scaled_matmul(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b, double scale,
                   bool accumulate) {
  const MatmulKernel kernel = a.size(-1) > 0 ? own_matmul_for(a) : nullptr;
  if (a.dim() == 3 && (a.is_cpu() || a.size(0) == 1)) {
    for (int64_t i = 0; i < a.size(0); ++i) scaled_matmul(target[i], a[i], b[i], scale, accumulate);
  } else if (a.dim() == 3) {
    target.baddbmm_(a, b, /*beta=*/accumulate ? 1 : 0, scale);
  } else if (kernel == nullptr) {
    target.addmm_(a, b, /*beta=*/accumulate ? 1 : 0, scale);
  } else {
    multiply_into(kernel, target, a, scale == 1 ? b : b.mul(scale), {}, accumulate);
  }
}

}  // namespace

at::Tensor matmul_of(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  const MatmulKernel kernel = own_matmul_for(a);
  if (kernel == nullptr || a.size(1) == 0) return bias.defined() ? at::addmm(bias, a, b) : a.mm(b);
  at::Tensor out = a.new_empty({a.size(0), b.size(1)});
  multiply_into(kernel, out, a, b, bias, /*accumulate=*/false);
  return out;
}

void add_matmul(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b, double scale) {
  if (a.size(-1) > 0) scaled_matmul(target, a, b, scale, /*accumulate=*/true);
}

void write_matmul(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b,
                  double scale) {
  scaled_matmul(target, a, b, scale, /*accumulate=*/false);
}

}  // namespace zerotrain
