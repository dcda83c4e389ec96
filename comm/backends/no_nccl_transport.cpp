// Stands in for nccl_transport.cpp in a build without CUDA.
#include "comm/backends/transport.h"
#include "core/error.h"

namespace zerotrain {

std::optional<std::string> nccl_version() { return std::nullopt; }

std::shared_ptr<Transport> make_nccl_transport(Job& /*job*/, const Group& /*group*/) {
  throw InputError("this zerotrain was built without CUDA and NCCL");
}

void abort_nccl(const std::vector<std::shared_ptr<Transport>>& /*transports*/) {}

}  // namespace zerotrain
