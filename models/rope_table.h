#pragma once

#include "models/forward_context.h"
#include "models/spec/architecture.h"

namespace zerotrain {

// RoPE's cosines and sines, for this rank's tokens.
at::Tensor rope_table_of(const Rope& rope, const ForwardContext& context);

}  // namespace zerotrain
