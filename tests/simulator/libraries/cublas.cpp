// cuBLAS and cuBLASLt. Products are checked and counted; their operator's dry run gives the values.
#include <cublasLt.h>
#include <cublas_v2.h>

#include "tests/simulator/card/work.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
};

namespace simulator {
namespace {

constexpr cublasStatus_t kDone = CUBLAS_STATUS_SUCCESS;

cublasStatus_t multiply(cudaStream_t stream, int64_t multiplications) {
  const Work& work = launch_foreign(stream, "a cuBLAS product");
  work.count(Count::kGemms);
  work.count(Count::kGemmFlops, 2 * multiplications);
  dry_run()->multiplies = true;
  return kDone;
}

cublasStatus_t gemm(cublasHandle_t handle, cublasOperation_t of_a, cublasOperation_t of_b, int m,
                    int n, int k, int lda, int ldb, int ldc, int batch = 1) {
  if (lda < (of_a == CUBLAS_OP_N ? m : k) || ldb < (of_b == CUBLAS_OP_N ? k : n) || ldc < m)
    return CUBLAS_STATUS_INVALID_VALUE;
  return multiply(handle->stream, int64_t{m} * n * k * batch);
}

// In the opaque words of a cuBLASLt layout.
enum LayoutWord : uint8_t { kRows, kColumns, kBatch };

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
  return multiply(handle->stream, n);
}

cublasStatus_t cublasSgemv(cublasHandle_t handle, cublasOperation_t, int m, int n, const float*,
                           const float*, int, const float*, int, const float*, float*, int) {
  return multiply(handle->stream, int64_t{m} * n);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t of_a, cublasOperation_t of_b,
                           int m, int n, int k, const float*, const float*, int lda, const float*,
                           int ldb, const float*, float*, int ldc) {
  return gemm(handle, of_a, of_b, m, n, k, lda, ldb, ldc);
}

cublasStatus_t cublasSgemmEx(cublasHandle_t handle, cublasOperation_t of_a, cublasOperation_t of_b,
                             int m, int n, int k, const float*, const void*, cudaDataType, int lda,
                             const void*, cudaDataType, int ldb, const float*, void*, cudaDataType,
                             int ldc) {
  return gemm(handle, of_a, of_b, m, n, k, lda, ldb, ldc);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t of_a, cublasOperation_t of_b,
                            int m, int n, int k, const void*, const void*, cudaDataType, int lda,
                            const void*, cudaDataType, int ldb, const void*, void*, cudaDataType,
                            int ldc, cublasComputeType_t, cublasGemmAlgo_t) {
  return gemm(handle, of_a, of_b, m, n, k, lda, ldb, ldc);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t of_a,
                                         cublasOperation_t of_b, int m, int n, int k, const float*,
                                         const float*, int lda, long long, const float*, int ldb,
                                         long long, const float*, float*, int ldc, long long,
                                         int batch) {
  return gemm(handle, of_a, of_b, m, n, k, lda, ldb, ldc, batch);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t of_a,
                                          cublasOperation_t of_b, int m, int n, int k, const void*,
                                          const void*, cudaDataType, int lda, long long,
                                          const void*, cudaDataType, int ldb, long long,
                                          const void*, void*, cudaDataType, int ldc, long long,
                                          int batch, cublasComputeType_t, cublasGemmAlgo_t) {
  return gemm(handle, of_a, of_b, m, n, k, lda, ldb, ldc, batch);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t,
                                        cudaDataType_t) {
  return create(product);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) { return destroy(product); }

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

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType,
                                          uint64_t rows, uint64_t columns, int64_t /*stride*/) {
  return create(layout, {{rows, columns, 1}});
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

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*,
                              cublasLtMatrixLayout_t a, const void*, cublasLtMatrixLayout_t,
                              const void*, const void*, cublasLtMatrixLayout_t, void*,
                              cublasLtMatrixLayout_t result, const cublasLtMatmulAlgo_t*, void*,
                              size_t, cudaStream_t stream) {
  return multiply(
      stream, a->data[kRows] * a->data[kColumns] * result->data[kColumns] * result->data[kBatch]);
}
