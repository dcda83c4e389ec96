#pragma once

#include "core/slice.h"
#include "zero/flat_buffer.h"

namespace zerotrain {

// Fills this rank's part of a 4-bit group, one bucket at a time. It reads the rank's own slices and
// the rest of the quantization blocks that they touch, so the codes equal those of the unsharded
// tensors.
void fill_quantized(const ParameterGroup& group, const FlatBuffer& stored,
                    const SliceSource& source, MemoryTracker& memory_tracker);

}  // namespace zerotrain
