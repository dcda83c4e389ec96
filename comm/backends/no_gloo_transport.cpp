// Stands in for gloo_transport.cpp in a build without Gloo's headers.
#include "comm/backends/transport.h"
#include "core/error.h"

namespace zerotrain {

bool built_with_gloo() { return false; }

std::shared_ptr<Transport> make_gloo_transport(Job& /*job*/, const Group& /*group*/) {
  throw InputError(
      "this zerotrain was built without Gloo, which CPU ranks on several hosts need; install "
      "libgloo-dev and build again");
}

}  // namespace zerotrain
