// The kernels that move the most bytes are compiled twice: for any arrays, and for the usual case
// of aligned bf16. In the second, the tests of type and alignment fold away, so a thread issues its
// loads back to back and needs far fewer registers.
#pragma once

#include "kernels/cuda/chunk.cuh"

namespace zerotrain::cuda {

enum class Format : uint8_t { kAny, kAlignedBf16 };

// For a kernel's launch bounds: how many blocks must fit a multiprocessor at once, which limits the
// registers. A higher number would spill on some GPU, and 0 leaves the choice to ptxas.
constexpr int least_blocks(Format format, int in_general, int if_specialized) {
  return format == Format::kAny ? in_general : if_specialized;
}

// Each specialised operation has a function `describe(op, visitor)`, which passes all of its arrays
// and sizes to these methods.
struct AlignmentCheck {
  // An array of the model's precision.
  __host__ __device__ void activations(const Array& array) {
    holds &= array.data == nullptr || array.dtype == DType::kBf16;
    other(array);
  }
  // An array whose type is still read at run time, such as a norm's weight.
  __host__ __device__ void other(const Array& array) {
    holds &= reinterpret_cast<uintptr_t>(array.data) % 16 == 0;
  }
  // A row's length or a stride, in elements.
  __host__ __device__ void size(int64_t elements) { holds &= elements % kChunk == 0; }
  // What only a rarer variant of the operation has, such as LayerNorm's bias.
  __host__ __device__ void absent(const Array& array) { holds &= array.data == nullptr; }
  __host__ __device__ void absent(bool flag) { holds &= !flag; }

  bool holds = true;
};

struct AlignmentPromise {
  __host__ __device__ static void activations(Array& array) {
    array.dtype = DType::kBf16;
    other(array);
  }
  __host__ __device__ static void other(Array& array) { array.aligned = true; }
  __host__ __device__ static void size(int64_t /*elements*/) {}
  __host__ __device__ static void absent(Array& array) { array.data = nullptr; }
  __host__ __device__ static void absent(bool& flag) { flag = false; }
};

template <class Op>
bool is_aligned_bf16(Op op) {
  AlignmentCheck check;
  describe(op, check);
  return check.holds;
}

// The same operation, with what the format promises written into it as constants.
template <Format Promised, class Op>
__device__ Op specialized(Op op) {
  if constexpr (Promised == Format::kAlignedBf16) {
    AlignmentPromise promise;
    describe(op, promise);
  }
  return op;
}

}  // namespace zerotrain::cuda
