#pragma once

#include "device/device.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The FLOP/s that MFU is measured against: the GPU's published peak, or else the measured speed of
// a large matmul.
double peak_flops_of(const Device& device, DType dtype, Log& log);

}  // namespace zerotrain
