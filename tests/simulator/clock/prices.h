// The simulator prices kernels by the same functions as the planner.
#pragma once

#include "runtime/pricing/prices.h"

namespace simulator {

namespace pricing = zerotrain::pricing;

}  // namespace simulator
