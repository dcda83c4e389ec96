// Records when each task ran, on every stream of a device.
#pragma once

#include <functional>
#include <list>

#include "device/buffer.h"

namespace zerotrain {

// The streams of a device. kHost, kDiskRead and kDiskWrite always run on the host.
enum class Lane : uint8_t {
  kCompute,
  kGather,
  kReduce,
  kUpload,
  kDownload,
  kHost,
  kDiskRead,
  kDiskWrite,
  // Copies to and from host memory that no host stream touches, so a GPU needs no worker thread for
  // them.
  kDirectCopy,
};
constexpr int kLaneCount = 9;

const char* name_of(Lane lane);

enum class Activity : uint8_t { kCompute, kCommunication, kOptimizer };

// What a timeline or a profiler shows for a task.
struct Label {
  const char* name = "work";  // must be a string literal
  Activity activity = Activity::kCompute;
  int block = -1;
};

// Seconds on the host's steady clock.
double seconds_now();

// A time on the host's steady clock. It is a function because a GPU can give the time only once the
// work is done.
using Stamp = std::function<double()>;

template <class Time>
struct BasicSpan {
  Lane lane = Lane::kCompute;
  Label label;
  Time reached{};  // the stream got to the work, and began to wait for other streams
  Time began{};
  Time ended{};
};

using PendingSpan = BasicSpan<Stamp>;
using Span = BasicSpan<double>;

// Collects the spans of submitted tasks. Only the thread that submits work may use it.
class Timeline {
 public:
  void add(std::shared_ptr<const PendingSpan> span, EventPtr done);
  // The spans that have ended since the last call. Does not wait.
  std::vector<Span> take_finished();

 private:
  std::list<std::pair<std::shared_ptr<const PendingSpan>, EventPtr>> pending_;
};

}  // namespace zerotrain
