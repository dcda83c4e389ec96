// A teacher, or a reference model: whether it suits the trained model, and how it is planned.
#pragma once

#include "runtime/setup/engine_builder.h"

namespace zerotrain {

std::string fingerprint_of_weights(const Placement& placement);

// The functions that check throw InputError.

// The reference must give the tokens of the data the same meaning.
void check_same_tokens(const Placement& reference, const Placement& trained,
                       const Dataset& dataset);

// For a model that runs in each step, on sequences of up to `longest` tokens. All its tokens must
// be the trained model's, so that only padding rows differ.
void check_can_run_beside(const Placement& frozen, const Placement& trained, int64_t longest);

// The number of tokens that both have rows for.
int64_t shared_vocabulary(const Placement& frozen, const Placement& trained);

FrozenWorkload workload_of_frozen(const Placement& frozen);

// `trained` has planned the memory of both.
RunPlan plan_beside(const RunPlan& trained, StoredModel frozen);

}  // namespace zerotrain
