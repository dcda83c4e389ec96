// All that the CUDA kernels take from the toolkit and the GPU. The tests put a host version of this
// one header first on the include path, and so run the same kernels and launches with no GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "device/cuda.h"

namespace zerotrain::cuda {

constexpr int kWarp = 32;
// A kernel whose launch bounds also ask for one block may use more registers, instead of spilling.
constexpr int kThreads = 256;

template <class Op>
void launch(void (*kernel)(Op), unsigned blocks, unsigned threads, const Op& op,
            int shared_bytes = 0) {
  if (blocks == 0) return;
  if (shared_bytes > 0) {
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "giving a fused kernel its shared memory");
  }
  kernel<<<blocks, threads, shared_bytes, current_cuda_stream()>>>(op);
  check_cuda(cudaGetLastError(), "launching a fused kernel");
}

// The `shared_bytes` of the launch.
template <class Layout>
__device__ Layout& shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

// All that follows needs capability 8.0.
inline bool has_bf16_tensor_cores() {
  int device = 0;
  int major = 0;
  check_cuda(cudaGetDevice(&device), "finding the current GPU");
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
             "reading the GPU's capability");
  return major >= 8;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
constexpr bool kCompiledForTensorCores = true;
#else
constexpr bool kCompiledForTensorCores = false;
#endif

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Starts copying 16 bytes to shared memory. Unless the source `exists`, it writes zeros.
__device__ inline void copy_async(void* shared, const void* global, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(exists ? 16 : 0)
               : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline unsigned pair_of_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A warp's operand of 16 by 16 bf16 values.
struct Fragment {
  unsigned quarters[4];
};

// Each lane names a row of 8 values in shared memory, and each eight lanes a quarter.
template <bool TransposesQuarters, class RowOfLane>
__device__ Fragment load_fragment(RowOfLane row_of) {
  Fragment fragment;
  unsigned* out = fragment.quarters;
  const unsigned row = shared_address(row_of(threadIdx.x % kWarp));
  if constexpr (TransposesQuarters) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(row)
                 : "memory");
  }
  return fragment;
}

// Adds a b' to the warp's sums, of which this thread has two rows and four columns from
// sums[row][column] on.
template <int Rows, int Columns>
__device__ void multiply_fragments(const Fragment& a, const Fragment& b,
                                   float (&sums)[Rows][Columns], int row, int column) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* upper = &sums[row][column + 2 * half];
    float* lower = &sums[row + 1][column + 2 * half];
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a.quarters[0]), "r"(a.quarters[1]), "r"(a.quarters[2]), "r"(a.quarters[3]),
          "r"(b.quarters[half]), "r"(b.quarters[half + 2]));
  }
}

}  // namespace zerotrain::cuda
