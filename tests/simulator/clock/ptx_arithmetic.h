// What PTX's instructions compute and cost, other than those that reach memory or branch.
#pragma once

#include <span>

#include "tests/simulator/clock/ptx.h"

namespace simulator::ptx {

// Widens a value of this type to 64 bits.
uint64_t extended(uint64_t value, Type type);

// Only integers steer our kernels' loops and addresses, so all that floats give is 0.
void compute(const Instruction& instruction, std::span<uint64_t> registers);

struct Cost {
  int instructions;  // that ptxas makes of it
  int cycles;        // until its result can be used
};

Cost cost_of(const Instruction& instruction);

}  // namespace simulator::ptx
