// cuDNN's attention. LibTorch builds a plan for each shape, which is slow, so sequences of
// different lengths are padded to a few. Its variable-length form is no help, since that keeps no
// plan.
#pragma once

#include <span>

#include "core/slice.h"
#include "kernels/attention/attention.h"

namespace zerotrain {

// The most tokens that cuDNN is given. Past this many, the other kernels bound their backward's
// workspace, and cuDNN does not.
constexpr int64_t kMostTokensForCudnn = 32768;
constexpr int64_t kWidestCudnnHead = 128;

// The shortest sequence that gains from a call of its own, by the GPU clock's estimate for an H100.
// It depends on no timing, so that a resumed run rounds as before.
int64_t shortest_for_cudnn(int64_t heads, int64_t head_size);

// The length that a sequence is padded to: a multiple of 128, with four in each doubling.
int64_t padded_for_cudnn(int64_t length);

// Neighbouring sequences that one call takes. Only a batch of one has padding.
struct CudnnBatch {
  Range tokens;
  int64_t count = 0;
  int64_t length = 0;  // with the padding
};

// The batches that cuDNN takes out of a tile with these sequences, in order.
std::vector<CudnnBatch> cudnn_batches(const CudnnLengths& taken, std::span<const int64_t> lengths);

// cuDNN's forward on one batch, with no sliding window, soft-capping or dropout, and what its
// backward needs beside the input and the output. The arguments are [tokens, heads, head_size] and
// hold the whole tile. The results hold only the batch's tokens.
class CudnnCall {
 public:
  CudnnCall(const CudnnBatch& batch, float scale) : batch_(batch), scale_(scale) {}

  at::Tensor forward(const at::Tensor& qkv, int64_t heads);
  // Returns the gradients of the queries, the keys and the values.
  Tensors backward(const at::Tensor& qkv, const at::Tensor& out, const at::Tensor& d_out) const;

 private:
  at::Tensor operand(const at::Tensor& all) const;
  at::Tensor by_token(const at::Tensor& result) const;

  CudnnBatch batch_;
  double scale_;
  at::Tensor log_sum_exps_;
  at::Tensor seed_;  // backward wants dropout's state even without dropout
  at::Tensor offset_;
};

// Computes `attention_workspace` for cuDNN. It is 0 for a shape that cuDNN never pads.
int64_t cudnn_attention_workspace(const AttentionShape& shape, int64_t element_bytes);

}  // namespace zerotrain
