#pragma once

#include "core/json.h"
#include "zerotrain/engine.h"

namespace zerotrain {

// The fields of a line of metrics.jsonl that every step has.
Json metrics_of(const StepResult& result, double seconds);

// Reports a step to the observer, with a warning if its gradient was not finite. An overflow under
// dynamic loss scaling is expected, and gets no warning.
void show_step(const StepResult& result, const Json& metrics, bool dynamic_scale,
               Observer& observer);

}  // namespace zerotrain
