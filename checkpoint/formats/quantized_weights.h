// Weights that are stored in FP8 or MXFP4, with scales beside them.
#pragma once

#include "checkpoint/formats/tensor_store.h"
#include "core/json.h"

namespace zerotrain {

constexpr const char* kQuantizationConfig = "quantization_config";

// Returns `stored` with each quantized tensor and its scales replaced by one tensor of `dtype`,
// which is dequantized as it is read. `settings` is the quantization_config of config.json. Throws
// InputError if the tensors and the settings do not fit together.
std::vector<StoredSlice> with_dequantized_weights(std::vector<StoredSlice> stored,
                                                  const Json& settings, DType dtype);

}  // namespace zerotrain
