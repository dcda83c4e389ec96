#pragma once

#include "device/device.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// What MFU is measured against: the card's published rate, or else that of a large matrix product.
double peak_flops_of(const Device& device, DType dtype, Log& log);

}  // namespace zerotrain
