// Streams whose work runs on the host.
#pragma once

#include <optional>

#include "core/random.h"
#include "device/stream.h"

namespace zerotrain {

struct WorkerOptions {
  int threads = 1;                    // for the work's own parallel loops
  std::optional<KeyedRandom> pauses;  // the test mode: pause at random
  // If set, this runs each task, for work that needs more than a plain call.
  std::function<void(const Stream::Work&)> run;
};

// A stream that does its work on the calling thread.
std::unique_ptr<Stream> make_inline_stream(Lane lane, std::optional<KeyedRandom> pauses);

// A stream that does its work on a thread of its own. Once a task has failed, all later tasks fail
// with the same error.
std::unique_ptr<Stream> make_worker_stream(Lane lane, WorkerOptions options = {});

}  // namespace zerotrain
