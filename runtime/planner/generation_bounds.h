// How a generator uses the memory that it may have.
#pragma once

#include <functional>

#include "generation/stages.h"
#include "runtime/planner/generation_work.h"

namespace zerotrain {

// One sequence at a time, with its prompt in short chunks.
GenerationBounds least_bounds(const GenerationWork& work);

// Grows the least bounds while they fit, and as far as the work gains from it.
GenerationBounds ample_bounds(const GenerationWork& work, const PipelinePosition& position,
                              bool gpu, const std::function<bool(const GenerationBounds&)>& fits);

}  // namespace zerotrain
