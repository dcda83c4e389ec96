#include "kernels/kernels.h"

#include "kernels/attention/reference_ops.h"
#include "kernels/cpu/variants.h"
#include "kernels/self_check.h"

namespace zerotrain {

std::vector<CpuKernels> supported_cpu_kernels() {
  std::vector<CpuKernels> variants;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (cpu_computes_in(DType::kBf16)) variants.push_back(avx512_bf16::kernels());
    variants.push_back(avx512::kernels());
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    variants.push_back(avx2::kernels());
  }
#endif
  variants.push_back(portable::kernels());
  // A CPU has its own attention kernels, and needs these only for a generated token.
  for (CpuKernels& variant : variants) add_reference_ops_for_attention(variant.fused);
  return variants;
}

CpuKernels best_cpu_kernels() {
  const std::vector<CpuKernels> variants = supported_cpu_kernels();
  const std::string limit = environment("ATEN_CPU_CAPABILITY").value_or("");
  for (const CpuKernels& variant : variants) {
    if (!limit.empty() && std::string_view(variant.instruction_set).starts_with(limit))
      return variant;
  }
  return limit == "default" ? variants.back() : variants.front();
}

Kernels kernels_for(const Device& device, KernelFamilies families, Log& log) {
  if (device.aten().is_cpu()) return best_cpu_kernels().fused;
  return without_faulty_kernels(cuda_kernels(), families, device.aten(), log);
}

}  // namespace zerotrain
