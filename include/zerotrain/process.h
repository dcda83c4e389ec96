// Functions that concern the process as a whole.
#pragma once

#include <string>

namespace zerotrain {

// The version line, such as "zerotrain 0.1.0 (LibTorch 2.13.0, CUDA 13.0, NCCL 2.29.7)".
std::string version();

// Throws Error if the LibTorch that is loaded is another release than the one that zerotrain was
// built with. A World checks this too.
void check_libtorch();

// Makes LibTorch allocate large CPU tensors from one growing arena of huge pages, for the rest of
// the process. A step then reuses the previous step's memory without a page fault, and holds little
// more than its tensors need. Call it once, before any thread starts; the library never calls it.
void use_tensor_arena();

}  // namespace zerotrain
