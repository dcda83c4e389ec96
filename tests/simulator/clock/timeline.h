// Places priced work in time. Each vector clock also holds the time at which all that it knows has
// ended, so events, waits and hand-overs between threads carry time as they carry order.
#pragma once

#include "tests/simulator/clock/prices.h"
#include "tests/simulator/gpu/work.h"

namespace simulator {

// The GPU that --gpu names. Without that option it is null, and no time passes.
inline const pricing::Hardware* timed_hardware() { return Machine::current().hardware(); }

struct Launches {
  int64_t count = 1;
  double not_before = 0;  // a collective starts when its last rank is ready
};

// The calling thread pays for the launches, and the work's stream for its price.
void charge(Work& work, const pricing::Price& price, Launches launches = {});

// Charges what `price_of` asks for the described work, if the clock runs.
template <class Description>
void charge_for(Work& work, const Description& description, Launches launches = {}) {
  if (const pricing::Hardware* gpu = timed_hardware())
    charge(work, price_of(description, *gpu), launches);
}

}  // namespace simulator
