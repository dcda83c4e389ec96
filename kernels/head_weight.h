// The matmuls of a language model's head. cuBLAS is several times slower if a row of logits is no
// multiple of 8 long, so on a GPU the logits are padded. The weight itself keeps its shape: only
// its last few rows are copied, into a matrix of 8.
#pragma once

#include "device/aten.h"

namespace zerotrain {

class HeadWeight {
 public:
  // `weight` is [vocabulary, hidden_size].
  explicit HeadWeight(const at::Tensor& weight);

  int64_t vocabulary() const { return vocabulary_; }
  // How many columns of the logits, and of their gradient, follow the vocabulary's.
  int64_t padding() const { return padding_; }

  // The logits, with zeros in the padding. `bias` may be undefined.
  at::Tensor logits(const at::Tensor& hidden, const at::Tensor& bias) const;
  void write_input_gradient(const at::Tensor& d_hidden, const at::Tensor& d_logits) const;
  void add_weight_gradient(const at::Tensor& d_weight, const at::Tensor& d_logits,
                           const at::Tensor& hidden) const;

 private:
  at::Tensor of_body(const at::Tensor& logits) const { return logits.slice(1, 0, body_.size(0)); }
  at::Tensor of_tail(const at::Tensor& logits) const { return logits.slice(1, body_.size(0)); }

  int64_t vocabulary_;
  int64_t padding_ = 0;
  at::Tensor body_;  // a view of the weight
  at::Tensor tail_;  // the weight's other rows and then zeros; undefined without padding
};

}  // namespace zerotrain
