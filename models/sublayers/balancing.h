// The MoE load-balancing loss. It is the auxiliary loss of transformers, but computed for each
// sequence alone, so that it does not depend on how samples are grouped.
#pragma once

#include "models/forward_context.h"

namespace zerotrain {

// Adds one layer's routing to `routing`, fp32 [tokens, 2 * experts], which starts undefined. A row
// has each expert's probability, and then a 1 for each expert that the token was routed to.
void add_routing(at::Tensor& routing, const at::Tensor& logits, const at::Tensor& chosen_ids);

// The sum of each sequence's loss times the number of its targets. `routing` is what `add_routing`
// has summed over `layers` layers, and `target_rows` are its rows that predict a target. All
// sequence-parallel ranks get the loss of their whole tile.
at::Tensor summed_balancing_loss(const at::Tensor& routing, int64_t layers,
                                 const at::Tensor& target_rows, const ForwardContext& context);

}  // namespace zerotrain
