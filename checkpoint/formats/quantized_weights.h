// Weights that are stored in FP8 or MXFP4, with scales beside them.
#pragma once

#include "checkpoint/formats/tensor_store.h"
#include "core/json.h"

namespace zerotrain {

constexpr const char* kQuantizationConfig = "quantization_config";

// `stored`, with each such tensor and its scales replaced by one of `dtype`, which is expanded as
// it is read. `settings` are that section of config.json. Throws InputError if they do not fit
// together.
std::vector<StoredSlice> with_codes_expanded(std::vector<StoredSlice> stored, const Json& settings,
                                             DType dtype);

}  // namespace zerotrain
