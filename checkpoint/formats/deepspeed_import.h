// The weights in a checkpoint that DeepSpeed wrote under ZeRO 1, 2 or 3, with or without AutoTP.
#pragma once

#include "checkpoint/formats/tensor_store.h"
#include "models/language_model.h"

namespace zerotrain {

// The folder with the shards, if `path` is such a folder or its "latest" file names one.
std::optional<Path> find_deepspeed_checkpoint(const Path& path);

// Where the fp32 master weights, and any frozen weights, lie in the folder's shards. `architecture`
// gives the shape that a tensor's tensor-parallel parts make together. Throws InputError for a
// missing or damaged shard.
std::vector<StoredSlice> list_deepspeed_weights(const Path& folder,
                                                const Architecture& architecture);

}  // namespace zerotrain
