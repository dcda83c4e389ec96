// cuBLAS and cuBLASLt. Matmuls are checked and counted; their operator's dry run gives the values.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <algorithm>

#include "tests/simulator/gpu/work.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
};

namespace simulator {
namespace {

constexpr cublasStatus_t kDone = CUBLAS_STATUS_SUCCESS;

cublasStatus_t launch_matmul(cudaStream_t stream, const pricing::Matmul& matmul) {
  const Work& work = launch_foreign(stream, "a cuBLAS matmul");
  work.count(Count::kGemms);
  work.count(Count::kGemmFlops, 2 * matmul.m * matmul.n * matmul.k * matmul.batch);
  if (!matmul.aligned) work.count(Count::kUnalignedGemms);
  dry_run()->matmuls.push_back(matmul);
  return kDone;
}

int bytes_of(uint64_t type) { return type == CUDA_R_32F ? 4 : 2; }

// LibTorch passes `beta` as a float on the host.
bool is_nonzero(const void* beta) { return *static_cast<const float*>(beta) != 0; }

// A column-major matrix.
struct Matrix {
  const void* start;
  uint64_t type;
  int64_t rows;
  int64_t stride;

  // The fast kernels for tensor cores load 16 bytes at a time.
  bool is_aligned() const {
    return type == CUDA_R_32F ||
           (reinterpret_cast<uintptr_t>(start) % 16 == 0 && rows % 8 == 0 && stride % 8 == 0);
  }
};

struct Operand {
  const void* start;
  cudaDataType type;
  int stride;
  cublasOperation_t operation = CUBLAS_OP_N;

  // The stored form of an operand that is `rows` by `columns` once its operation is applied.
  Matrix as_stored(int rows, int columns) const {
    return {start, type, operation == CUBLAS_OP_N ? rows : columns, stride};
  }
};

cublasStatus_t gemm(cublasHandle_t handle, int m, int n, int k, Operand a, Operand b, Operand c,
                    const void* beta, int batch = 1) {
  const std::array matrices = {a.as_stored(m, k), b.as_stored(k, n), c.as_stored(m, n)};
  if (std::ranges::any_of(matrices, [](const Matrix& x) { return x.stride < x.rows; }))
    return CUBLAS_STATUS_INVALID_VALUE;
  return launch_matmul(handle->stream,
                       {.m = m,
                        .n = n,
                        .k = k,
                        .batch = batch,
                        .input_bytes = bytes_of(a.type),
                        .output_bytes = bytes_of(c.type),
                        .accumulates = is_nonzero(beta),
                        .aligned = std::ranges::all_of(matrices, &Matrix::is_aligned),
                        .tf32 = handle->math == CUBLAS_TF32_TENSOR_OP_MATH});
}

// What we keep in the opaque words of a cuBLASLt layout.
enum LayoutWord : uint8_t { kRows, kColumns, kBatch, kType, kStride };

bool is_aligned(const void* start, cublasLtMatrixLayout_t layout) {
  return Matrix{start, layout->data[kType], static_cast<int64_t>(layout->data[kRows]),
                static_cast<int64_t>(layout->data[kStride])}
      .is_aligned();
}

template <class Descriptor>
cublasStatus_t create(Descriptor** descriptor, Descriptor value = {}) {
  *descriptor = new Descriptor(value);
  return kDone;
}

template <class Descriptor>
cublasStatus_t destroy(Descriptor* descriptor) {
  delete descriptor;
  return kDone;
}

template <class Value>
cublasStatus_t assign(Value& target, Value value) {
  target = value;
  return kDone;
}

}  // namespace
}  // namespace simulator

using namespace simulator;

cublasStatus_t cublasCreate(cublasHandle_t* handle) { return create(handle); }

cublasStatus_t cublasDestroy(cublasHandle_t handle) { return destroy(handle); }

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return assign(handle->stream, stream);
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t, void*, size_t) { return kDone; }

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) {
  return assign(*mode, handle->math);
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return assign(handle->math, mode);
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t* mode) {
  return assign(*mode, handle->pointers);
}

cublasStatus_t cublasSetPointerMode(cublasHandle_t handle, cublasPointerMode_t mode) {
  return assign(handle->pointers, mode);
}

cublasStatus_t cublasSdot(cublasHandle_t handle, int n, const float*, int, const float*, int,
                          float*) {
  return launch_matmul(handle->stream, {.k = n, .input_bytes = 4, .output_bytes = 4});
}

cublasStatus_t cublasSgemv(cublasHandle_t handle, cublasOperation_t, int m, int n, const float*,
                           const float*, int, const float*, int, const float*, float*, int) {
  return launch_matmul(handle->stream, {.m = m, .k = n, .input_bytes = 4, .output_bytes = 4});
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t of_a,
                                          cublasOperation_t of_b, int m, int n, int k, const void*,
                                          const void* a, cudaDataType a_type, int lda, long long,
                                          const void* b, cudaDataType b_type, int ldb, long long,
                                          const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long, int batch, cublasComputeType_t,
                                          cublasGemmAlgo_t) {
  return gemm(handle, m, n, k, {a, a_type, lda, of_a}, {b, b_type, ldb, of_b}, {c, c_type, ldc},
              beta, batch);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t of_a,
                                         cublasOperation_t of_b, int m, int n, int k, const float*,
                                         const float* a, int lda, long long, const float* b,
                                         int ldb, long long, const float* beta, float* c, int ldc,
                                         long long, int batch) {
  return gemm(handle, m, n, k, {a, CUDA_R_32F, lda, of_a}, {b, CUDA_R_32F, ldb, of_b},
              {c, CUDA_R_32F, ldc}, beta, batch);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t of_a, cublasOperation_t of_b,
                            int m, int n, int k, const void*, const void* a, cudaDataType a_type,
                            int lda, const void* b, cudaDataType b_type, int ldb, const void* beta,
                            void* c, cudaDataType c_type, int ldc, cublasComputeType_t,
                            cublasGemmAlgo_t) {
  return gemm(handle, m, n, k, {a, a_type, lda, of_a}, {b, b_type, ldb, of_b}, {c, c_type, ldc},
              beta);
}

cublasStatus_t cublasSgemmEx(cublasHandle_t handle, cublasOperation_t of_a, cublasOperation_t of_b,
                             int m, int n, int k, const float*, const void* a, cudaDataType a_type,
                             int lda, const void* b, cudaDataType b_type, int ldb,
                             const float* beta, void* c, cudaDataType c_type, int ldc) {
  return gemm(handle, m, n, k, {a, a_type, lda, of_a}, {b, b_type, ldb, of_b}, {c, c_type, ldc},
              beta);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t of_a, cublasOperation_t of_b,
                           int m, int n, int k, const float*, const float* a, int lda,
                           const float* b, int ldb, const float* beta, float* c, int ldc) {
  return gemm(handle, m, n, k, {a, CUDA_R_32F, lda, of_a}, {b, CUDA_R_32F, ldb, of_b},
              {c, CUDA_R_32F, ldc}, beta);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmul, cublasComputeType_t,
                                        cudaDataType_t) {
  return create(matmul);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmul) { return destroy(matmul); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t,
                                              const void*, size_t) {
  return kDone;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t,
                                                    cublasLtMatmulPreferenceAttributes_t,
                                                    const void*, size_t) {
  return kDone;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t stride) {
  return create(layout, {{rows, columns, 1, type, static_cast<uint64_t>(stride)}});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy(layout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t /*bytes*/) {
  if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
    layout->data[kBatch] = *static_cast<const int32_t*>(value);
  return kDone;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t*, int* found) {
  return assign(*found, 1);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void* a,
                              cublasLtMatrixLayout_t of_a, const void* b,
                              cublasLtMatrixLayout_t of_b, const void* beta, const void*,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t of_d,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
  const auto size = [](cublasLtMatrixLayout_t layout, LayoutWord word) {
    return static_cast<int64_t>(layout->data[word]);
  };
  const int64_t m = size(of_d, kRows);
  return launch_matmul(
      stream, {.m = m,
               .n = size(of_d, kColumns),
               .k = size(of_a, kRows) * size(of_a, kColumns) / std::max<int64_t>(m, 1),
               .batch = size(of_d, kBatch),
               .input_bytes = bytes_of(of_a->data[kType]),
               .output_bytes = bytes_of(of_d->data[kType]),
               .accumulates = is_nonzero(beta),
               .aligned = is_aligned(a, of_a) && is_aligned(b, of_b) && is_aligned(d, of_d)});
}
