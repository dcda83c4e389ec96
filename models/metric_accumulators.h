// The sums that a language model's blocks keep on the device during a step, for its metrics.
#pragma once

#include "engine/blocks/engine_context.h"
#include "models/spec/architecture.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The ranges below are indices into EngineContext::accumulators.

// How many targets were the argmax of their logits. Only evaluation counts them.
constexpr Range kArgmaxAccumulator = {0, 1};
// Sums whose meaning the batch's objective defines.
constexpr Range kObjectiveAccumulators = {1, 4};
// The MoE load-balancing loss.
constexpr Range kBalancingAccumulator = {4, 5};
// How many tokens were routed to each of a layer's experts.
Range load_accumulators(int64_t experts, int64_t layer);

int64_t accumulator_count(const Architecture& model);

// Adds `values` to the accumulators at `places`, unless the block is being recomputed.
void accumulate(const EngineContext& context, Range places, const at::Tensor& values);

// The experts' load and balancing loss, from the accumulators' sums over the ranks. A dense model
// has none.
Metrics read_moe_metrics(const Architecture& model, std::span<const double> accumulators,
                         int64_t targets);

}  // namespace zerotrain
