#pragma once

#include "runtime/run/setup.h"

namespace zerotrain {

// The run would fit if no sample were longer than `length`.
struct RecordsTooLong : CapacityError {
  RecordsTooLong(const std::string& explanation, int64_t fitting_length)
      : CapacityError("{}", explanation), length(fitting_length) {}

  int64_t length;
};

// Before anything is loaded: compares what the run needs with what the ranks have free. Under
// --auto-fit it changes the config, the engine's options and the batch shape. Throws CapacityError
// with the explanation. Collective.
void check_fit(Config& config, Setup& setup, BatchShape& batch, const Dataset& dataset, Job& job,
               Log& log);

}  // namespace zerotrain
