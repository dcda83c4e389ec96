// The weights in a checkpoint that DeepSpeed wrote under ZeRO 1, 2 or 3, with or without AutoTP.
#pragma once

#include "checkpoint/formats/tensor_store.h"
#include "models/language_model.h"

namespace zerotrain {

// The folder with the shards, if `path` is one or its "latest" file names one.
std::optional<Path> find_deepspeed_checkpoint(const Path& path);

// Where the fp32 master weights, and any frozen weights, lie in those shards. The model says what
// shape tensor-parallel parts make together. Throws InputError for a missing or damaged shard.
std::vector<StoredSlice> list_deepspeed_weights(const Path& folder,
                                                const Architecture& architecture);

}  // namespace zerotrain
