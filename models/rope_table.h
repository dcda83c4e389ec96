#pragma once

#include <span>

#include "kernels/attention/sequence_layout.h"
#include "models/spec/architecture.h"

namespace zerotrain {

// RoPE's cosines and sines, for the tokens of sequences that lie end to end.
at::Tensor rope_table_of(const Rope& rope, const at::Tensor& positions,
                         const SequenceLayout& sequences);

}  // namespace zerotrain
