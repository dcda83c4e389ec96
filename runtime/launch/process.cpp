#include "zerotrain/process.h"

#include <dlfcn.h>
#include <torch/version.h>

#include "comm/backends/transport.h"
#include "device/device.h"

// Part of LibTorch's stable C interface: its major, minor and patch numbers, in the top three
// bytes.
extern "C" uint64_t aoti_torch_abi_version();

namespace zerotrain {

std::string version() {
  const std::optional<std::string> cuda = cuda_version();
  return formatted("zerotrain {} (LibTorch {}, {})", ZEROTRAIN_VERSION, TORCH_VERSION,
                   cuda ? formatted("CUDA {}, NCCL {}", *cuda, nccl_version().value_or(""))
                        : "no CUDA, no NCCL");
}

void check_libtorch() {
  const uint64_t major = aoti_torch_abi_version() >> 56;
  const uint64_t minor = aoti_torch_abi_version() >> 48 & 0xFF;
  if (major == TORCH_VERSION_MAJOR && minor == TORCH_VERSION_MINOR) return;
  Dl_info library{.dli_fname = "?"};
  ::dladdr(::dlsym(RTLD_DEFAULT, "aoti_torch_abi_version"), &library);
  throw Error(
      "this zerotrain was built with LibTorch {}, but {} is LibTorch {}.{}. Put the lib folder of "
      "the right one first in LD_LIBRARY_PATH, or build zerotrain again",
      TORCH_VERSION, library.dli_fname, major, minor);
}

}  // namespace zerotrain
