#pragma once

#include "kernels/recurrent/convolution.h"
#include "models/sublayers/sublayer.h"

namespace zerotrain {

// The short convolution of a recurrent mixer.
class Convolution {
 public:
  struct Spec {
    std::string module;
    int64_t module_channels = 0;
    std::vector<Range> channels;  // this rank's, in the order in which it uses them
    Replication replication;
    int64_t kernel_size = 0;
    bool bias = false;
    Activation activation = Activation::kSilu;
  };
  // Picks the rows of a weight that belong to the channels that this rank mixes in a call.
  using OwnRows = std::function<at::Tensor(const at::Tensor& weight)>;

  Convolution() = default;
  Convolution(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);

  // `x` has a row for each of the tile's tokens. In generation, `cache` starts with
  // `cached_tensor`.
  at::Tensor operator()(const Tensors& weights, const at::Tensor& x, const OwnRows& own_rows,
                        std::span<const at::Tensor> cache, const ForwardContext& context) const;

  // Each sequence's latest inputs.
  CachedTensor cached_tensor() const { return {.row = {kernel_size_ - 1, channels_}}; }

 private:
  int64_t channels_ = 0;
  int64_t kernel_size_ = 0;
  Activation activation_ = Activation::kSilu;
  ParameterList::Handle weight_;
  ParameterList::Handle bias_;
};

}  // namespace zerotrain
