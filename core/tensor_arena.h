#pragma once

namespace zerotrain {

// Makes LibTorch take large CPU tensors from one growing stretch of huge pages, for the rest of the
// process. A step then reuses the last step's memory without a page fault, and holds little more
// than its tensors need. This is for a program to choose; the library never calls it.
void use_tensor_arena();

}  // namespace zerotrain
