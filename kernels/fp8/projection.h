// Projections whose three matmuls run in FP8. The weights and their gradients stay in bf16.
#pragma once

#include <map>
#include <memory>

#include "kernels/linear.h"

namespace zerotrain {

// Lets all tiles and chunks use one FP8 copy of a weight, on this thread and for this object's
// lifetime. The weights must not change meanwhile.
class Fp8WeightCache {
 public:
  Fp8WeightCache();
  Fp8WeightCache(const Fp8WeightCache&) = delete;
  Fp8WeightCache& operator=(const Fp8WeightCache&) = delete;
  ~Fp8WeightCache();

  struct Copies {
    Fp8Rows rows;
    Fp8Rows transpose;
  };

 private:
  std::map<const void*, Copies> copies_;
};

// Autograd carries only bf16. So a backward that makes a gradient in FP8 leaves it here for the
// projection before it, and gives autograd a tensor with no storage of its own.
using Fp8Gradient = std::shared_ptr<Fp8Rows>;

struct Fp8Projection {
  at::Tensor weight;
  at::Tensor bias;  // may be undefined, and must be if there is a `gradient`
  WeightLayout layout = WeightLayout::kOutIn;
  bool unread = false;   // as in Onto
  Fp8Gradient gradient;  // null if the output's gradient comes in bf16
};

// Like `project`, for at least one token. `x.fp8` must be defined, and is all that backward keeps.
at::Tensor project_in_fp8(const Kernels& kernels, const ProjectionInput& x,
                          const Fp8Projection& projection);

// A gated activation between two such projections. Its result and its input's gradient exist only
// in FP8, and the result's `values` must not be read.
ProjectionInput activate_in_fp8(const Kernels& kernels, const at::Tensor& x, Activation function,
                                const Fp8Gradient& gradient);

}  // namespace zerotrain
