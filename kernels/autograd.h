// All that zerotrain needs of autograd, behind one small header: LibTorch's own take ten seconds a
// file to compile.
#pragma once

#include <functional>

#include "core/slice.h"
#include "device/aten.h"

namespace zerotrain {

// From the gradients of an operation's outputs to those of its inputs, in their order. An
// undefined tensor stands for zero, on both sides.
using Backward = std::function<Tensors(const Tensors& output_gradients)>;

struct Recorded {
  Tensors outputs;
  // Keeps what it needs by capturing it. An output must be captured detached, or it would keep
  // itself alive.
  Backward backward;
};

// Runs `forward` outside autograd and records it as one operation on `inputs`, some of which may be
// undefined.
Tensors record(const Tensors& inputs, const std::function<Recorded()>& forward);

// `function(inputs)`, of which only the inputs are kept: backward calls it again.
Tensors recomputed(const Tensors& inputs, const std::function<Tensors(const Tensors&)>& function);

// A function that works row by row, and gives a result like its first input.
struct RowWise {
  std::function<at::Tensor(const Tensors& own_rows, Range rows)> function;
  Tensors weights;  // that it uses
  int64_t rows_at_once = 0;
  bool values_unread = false;  // only backward is wanted, so forward computes nothing
};

// As `recomputed`, some rows at a time in both directions. Inputs may be undefined.
at::Tensor in_pieces(const Tensors& inputs, const RowWise& work);

// Whether a backward pass will ask for this tensor's gradient.
bool wants_gradient(const at::Tensor& tensor);

// The gradient of a weight, for backward to add to in place; undefined for a frozen one. The engine
// points it into the flat gradient buffer, so an operation that uses this saves a tensor and a
// copy.
at::Tensor gradient_sink(const at::Tensor& weight);

// Sinks that were not zeroed, for as long as this lives on the thread. Whatever adds to one must
// `claim_if_blank` first.
class UnzeroedGradients {
 public:
  explicit UnzeroedGradients(Tensors sinks);
  UnzeroedGradients(const UnzeroedGradients&) = delete;
  UnzeroedGradients& operator=(const UnzeroedGradients&) = delete;
  ~UnzeroedGradients();

  void zero_the_unclaimed();

 private:
  Tensors sinks_;
};

// Whether the caller is the first to come to a blank sink, and so must overwrite all of it.
bool claim_if_blank(const at::Tensor& sink);

// Backward from `outputs`, on the calling thread. Skips those that have no gradient.
void run_backward(const Tensors& outputs, const Tensors& output_gradients);

}  // namespace zerotrain
