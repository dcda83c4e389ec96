#pragma once

#include "core/json.h"
#include "zerotrain/engine.h"

namespace zerotrain {

// What every step has of a line of metrics.jsonl.
Json metrics_of(const StepResult& result, double seconds);

// Shows a step to the observer, with a warning if its gradient was not finite. Overflows belong to
// a dynamic loss scale, and draw none.
void show_step(const StepResult& result, const Json& metrics, bool dynamic_scale,
               Observer& observer);

}  // namespace zerotrain
