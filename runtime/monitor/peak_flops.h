#pragma once

#include "device/device.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The FLOP/s that MFU is measured against: the GPU's published peak, or else the measured speed of
// a large matmul.
double peak_flops_of(const Device& device, DType dtype, Log& log);

// The FLOP/s of a large matmul, and the bytes a second that a large addition reads and writes.
double measure_peak_flops(const Device& device, DType dtype);
double measure_bandwidth(const Device& device);

}  // namespace zerotrain
