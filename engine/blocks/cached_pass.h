// What blocks and the generator tell each other about the cache.
#pragma once

#include "core/slice.h"
#include "kernels/decoding/cached_attention.h"

namespace zerotrain {

// A tensor that a block keeps in generation. It has a row for each cached token, as keys and values
// do, or for each sequence, as a recurrent state does. A new sequence's rows start as zeros.
struct CachedTensor {
  bool per_token = false;
  Shape row;
  bool in_fp32 = false;  // otherwise in the compute dtype
};

// A pass of generation. Chunks of prompts come first, and then one token of each other sequence.
struct CachedPass {
  SequenceLayout sequences;
  PagedTokens paged;
  // Each sequence's row of the tensors that have one for each: on the host for the chunks of
  // prompts, and on the device for the rest.
  std::vector<int64_t> prefill_slots;
  at::Tensor decode_slots;
};

}  // namespace zerotrain
