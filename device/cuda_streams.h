// Streams whose work runs on a GPU.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include "core/cancellation.h"
#include "device/stream.h"

namespace zerotrain {

// The calling thread launches the work. A GPU cannot wait for the host, so if the work follows a
// host stream's, the calling thread waits for that.
std::unique_ptr<Stream> make_cuda_stream(Lane lane, c10::cuda::CUDAStream stream,
                                         std::shared_ptr<Cancellation> cancellation);

// A worker launches each copy and waits for it. So neither a copy that follows host work nor one of
// pageable memory holds up the calling thread.
std::unique_ptr<Stream> make_cuda_copy_stream(Lane lane, c10::cuda::CUDAStream stream,
                                              std::shared_ptr<Cancellation> cancellation);

}  // namespace zerotrain
