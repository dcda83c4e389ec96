// Preloaded before NCCL, it gives an abort that never returns, as that of a broken GPU may.
#include <unistd.h>

extern "C" int ncclCommAbort(void* /*communicator*/) {  // NOLINT(readability-identifier-naming)
  while (true) ::pause();
}
