#pragma once

#include "core/slice.h"
#include "zero/flat_buffer.h"

namespace zerotrain {

// Fills this rank's part of a 4-bit group, a stripe at a time. It reads the rank's own slices, and
// what their blocks need beside them, so the codes are those of the whole tensors.
void fill_quantized(const ParameterGroup& group, const FlatBuffer& stored,
                    const SliceSource& source, MemoryTracker& memory_tracker);

}  // namespace zerotrain
