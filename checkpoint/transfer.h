// Moves a rank's state between its device and the host, through two small pinned buffers: one is
// copied while the other is read or written.
#pragma once

#include <functional>

#include "zero/optimizer.h"

namespace zerotrain {

using SliceSource = std::function<void(const Slice& slice, DType dtype, void* target)>;
using SliceSink = std::function<void(const Slice& slice, DType dtype, const void* source)>;

void fill_holdings(const std::vector<Holding>& holdings, const SliceSource& source, Ledger& ledger);

// The sink gets the holdings in order, in pieces.
void drain_holdings(const std::vector<Holding>& holdings, const SliceSink& sink, Ledger& ledger);

}  // namespace zerotrain
