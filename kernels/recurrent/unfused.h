// The recurrences in ATen. This is their reference implementation, and runs wherever the fused
// kernels cannot.
#pragma once

#include "kernels/recurrent/recurrence.h"

namespace zerotrain {

at::Tensor recur_unfused(const Kernels& kernels, const RecurrentHeads& heads,
                         const RecurrentInputs& inputs, const at::Tensor& state);

RecurrenceMemory unfused_recurrence_memory(const RecurrentHeads& heads, int64_t tokens, bool gpu);

}  // namespace zerotrain
