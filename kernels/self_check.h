// Compares kernels with their reference implementations on random inputs: at start-up on a GPU, and
// in the tests.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>

#include "device/aten.h"
#include "kernels/ops.h"
#include "zerotrain/observer.h"

namespace zerotrain {

struct Trial {
  at::Device device = at::kCPU;
  DType dtype = DType::kFp32;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t misalignment = 0;  // every array starts this many elements past an aligned address
};

struct KernelCheck {
  const char* name;
  // Runs the operation on inputs that depend only on the trial. Returns all memory that it may
  // write, with a margin around it.
  Tensors (*run)(const Kernels&, const Trial&);
  void (*use_reference)(Kernels&);
  bool is_specialized = false;  // its CUDA kernel has other forms for aligned bf16
  // Lengths of rows that only this kernel has further forms for.
  std::span<const int64_t> more_columns;
  bool needs_aligned_bf16 = false;  // it has no other forms than those
  double least_tolerance = 0;  // relative; for results that are coarser than their arrays' type
  // Its matmuls take rounded intermediate values, so its errors are relative to an array's largest
  // element.
  bool chains_matmuls = false;
};

constexpr bool kSpecialized = true;

template <auto... Members>
void use_reference(Kernels& kernels) {
  ((kernels.*Members = reference_kernels().*Members), ...);
}

// The checks of the kernels that any model may use, and of these families.
std::vector<KernelCheck> kernel_checks(KernelFamilies families);

// How the kernel differs from its reference implementation by more than rounding, if it does.
std::optional<std::string> difference_from_reference(const KernelCheck& check,
                                                     const Kernels& kernels, const Trial& trial);

// Runs a trial of one of LibTorch's kernels. Returns the fault that it finds, or the error that it
// throws.
std::optional<std::string> fault_in(const std::function<std::optional<std::string>()>& attempt);

// Together these run every form of a CUDA kernel.
std::vector<Trial> start_up_trials(const KernelCheck& check, at::Device device);

// Returns `kernels`, with the reference implementation in place of each kernel that differs from
// it. Each replacement logs a warning.
Kernels without_faulty_kernels(Kernels kernels, KernelFamilies families, at::Device device,
                               Log& log);

}  // namespace zerotrain
