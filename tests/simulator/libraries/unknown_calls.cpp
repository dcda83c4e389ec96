// Every function of NVIDIA's libraries that the other files do not define is a fault, by name.
#include "tests/simulator/machine.h"

#define NVIDIA_FUNCTION(name)                           \
  extern "C" __attribute__((weak)) void name() {        \
    simulator::report_fault(#name " is not simulated"); \
  }

#include "nvidia_functions.inc"
