// The two halves of LoRA's adapters, on either side of the matmul that they adapt.
#pragma once

#include "core/slice.h"
#include "kernels/dropout.h"
#include "kernels/linear.h"

namespace zerotrain {

struct Reduced {
  at::Tensor values;  // [tokens, the adapters' ranks]
  // The input, for the adapted matmul and for nothing else. Backward then adds to its gradient in
  // place.
  ProjectionInput input;
};

// Applies LoRA's A matrices. With `dropouts`, the weight's rows form that many equal parts, and
// each part sees `x` through its own dropout. Backward applies the dropouts again, so it keeps no
// more than `project` does.
Reduced project_down(const Kernels& kernels, const ProjectionInput& x, const at::Tensor& weight,
                     const std::vector<Dropout>& dropouts);

// Neighbouring adapters of one size: their columns of a result and of the reduced values, and their
// B matrices [columns, rank], one below the other.
struct LowRankTerm {
  Range columns;
  Range reduced_columns;
  at::Tensor up;
};

// Adds `scale` times the terms to `onto.sum`. Without that, the terms must cover all columns of the
// result.
at::Tensor add_low_rank(const Onto& onto, const at::Tensor& reduced,
                        const std::vector<LowRankTerm>& terms, double scale);

}  // namespace zerotrain
