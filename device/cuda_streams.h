// Streams whose work runs on a GPU.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include "core/cancellation.h"
#include "device/stream.h"

namespace zerotrain {

// A stream whose work the calling thread launches. A GPU cannot wait for the host, so if the work
// depends on a host stream's work, the calling thread does that waiting.
std::unique_ptr<Stream> make_cuda_stream(Lane lane, c10::cuda::CUDAStream stream,
                                         std::shared_ptr<Cancellation> cancellation);

// A stream with a worker thread that launches each copy and waits for it. So the calling thread is
// not held up by a copy that depends on host work, nor by a copy of pageable memory.
std::unique_ptr<Stream> make_cuda_copy_stream(Lane lane, c10::cuda::CUDAStream stream,
                                              std::shared_ptr<Cancellation> cancellation);

}  // namespace zerotrain
