#pragma once

#include <span>

#include "core/aten.h"
#include "models/architecture.h"

namespace zerotrain {

// RoPE's cosines and sines, for the tokens of sequences that lie end to end.
at::Tensor rotary_table_of(const Rotary& rotary, const at::Tensor& positions,
                           std::span<const int64_t> sequence_lengths);

}  // namespace zerotrain
