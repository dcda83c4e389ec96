// All that zerotrain needs of autograd, behind one small header: LibTorch's own headers take ten
// seconds per file to compile.
#pragma once

#include <functional>

#include "core/slice.h"
#include "device/aten.h"

namespace zerotrain {

// Maps the gradients of an operation's outputs to those of its inputs, in their order. An undefined
// tensor stands for zero, on both sides.
using Backward = std::function<Tensors(const Tensors& output_gradients)>;

struct Recorded {
  Tensors outputs;
  // The function keeps what it needs by capturing it. An output must be captured detached, or it
  // would keep itself alive.
  Backward backward;
};

// Runs `forward` outside autograd and records it as one operation on `inputs`, some of which may be
// undefined.
Tensors record(const Tensors& inputs, const std::function<Recorded()>& forward);

// Returns `function(inputs)` with activation checkpointing: only the inputs are kept, and backward
// calls the function again.
Tensors recomputed(const Tensors& inputs, const std::function<Tensors(const Tensors&)>& function);

// A function that works row by row, and gives a result like its first input.
struct RowWise {
  std::function<at::Tensor(const Tensors& own_rows, size_t chunk)> function;
  Tensors weights;  // the weights that `function` uses
  std::vector<Range> chunks;
  bool values_unread = false;  // only backward is wanted, so forward computes nothing
};

// Like `recomputed`, but forward and backward both work on one chunk of rows at a time. Inputs may
// be undefined.
at::Tensor recomputed_in_chunks(const Tensors& inputs, const RowWise& work);

// Whether a backward pass will ask for this tensor's gradient.
bool wants_gradient(const at::Tensor& tensor);

// The gradient buffer of a weight, for backward to add to in place. It is undefined for a frozen
// weight. The engine makes it a view of the flat gradient buffer, so an operation that uses it
// saves a tensor and a copy.
at::Tensor gradient_buffer_of(const at::Tensor& weight);

// Marks gradient buffers as not yet zeroed, on this thread and for this object's lifetime. Code
// that adds to such a buffer must call `claim_if_unzeroed` first.
class UnzeroedGradients {
 public:
  explicit UnzeroedGradients(Tensors gradient_buffers);
  UnzeroedGradients(const UnzeroedGradients&) = delete;
  UnzeroedGradients& operator=(const UnzeroedGradients&) = delete;
  ~UnzeroedGradients();

  void zero_the_unclaimed();

 private:
  Tensors gradient_buffers_;
};

// Whether the caller is the first to write to a gradient buffer that was not zeroed, and so must
// overwrite all of it.
bool claim_if_unzeroed(const at::Tensor& gradient_buffer);

// Runs backward from `outputs`, on the calling thread. It skips the outputs that have no gradient.
void run_backward(const Tensors& outputs, const Tensors& output_gradients);

}  // namespace zerotrain
