// The loss that spreads tokens over the experts. It is transformers', taken for each sequence
// alone, so that it does not depend on how samples are grouped.
#pragma once

#include "models/token_batch.h"

namespace zerotrain {

// Adds a layer to fp32 [tokens, 2 * experts], which starts undefined: each expert's probability,
// and then whether it was chosen.
void add_routing(at::Tensor& routing, const at::Tensor& logits, const at::Tensor& chosen_ids);

// From that sum over `layers`: each sequence's loss, times the number of its targets.
at::Tensor summed_balancing_loss(const at::Tensor& routing, int64_t layers,
                                 const TokenBatch& batch);

}  // namespace zerotrain
