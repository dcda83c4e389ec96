// Stands in for cuda_device.cpp in a build without CUDA.
#include "device/device.h"

namespace zerotrain {

std::unique_ptr<Device> make_cuda_device(int /*index*/,
                                         const std::shared_ptr<Cancellation>& /*cancellation*/) {
  throw InputError("this zerotrain was built without CUDA");
}

int cuda_device_count() { return 0; }

std::optional<std::string> cuda_version() { return std::nullopt; }

}  // namespace zerotrain
