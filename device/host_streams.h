// Streams whose work runs on the host.
#pragma once

#include <optional>

#include "core/random.h"
#include "device/stream.h"

namespace zerotrain {

struct WorkerOptions {
  int threads = 1;                    // for the work's own parallel loops
  std::optional<KeyedRandom> pauses;  // the test mode: pause at random
  // Runs each piece of work, if it needs more than a call.
  std::function<void(const Stream::Work&)> run;
};

// Does its work on the calling thread.
std::unique_ptr<Stream> make_inline_stream(Lane lane, std::optional<KeyedRandom> pauses);

// Does its work on a thread of its own. Once work has failed, all that follows it fails alike.
std::unique_ptr<Stream> make_worker_stream(Lane lane, WorkerOptions options = {});

}  // namespace zerotrain
