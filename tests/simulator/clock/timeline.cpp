#include "tests/simulator/clock/timeline.h"

#include <deque>
#include <unordered_map>

#include "tests/simulator/gpu/host_threads.h"

namespace simulator {
namespace {

struct Queue {
  std::deque<double> ends;  // of the stream's latest launches
  double gpu_seconds = 0;   // how much of the GPU the stream has used
};

struct Timelines {
  std::unordered_map<const Stream*, Queue> queues;
  std::array<Stream*, kMostGpus> busiest{};
};

// The host can run only so far ahead of a stream.
void pay_for_launches(VectorClock& host, Queue& queue, int64_t launches) {
  while (!queue.ends.empty() && std::ssize(queue.ends) + launches > pricing::kMostQueuedLaunches) {
    host.advance_to(queue.ends.front());
    queue.ends.pop_front();
  }
  host.advance_to(host.seconds() + launches * pricing::kLaunchSeconds);
}

// Kernels on two streams run at once, but share one GPU. The busiest stream, which is the one that
// computes, falls behind by what the others take. A stream that was idle anyway loses nothing.
void share_the_gpu(Stream& stream, double gpu_seconds) {
  auto& [queues, busiest_streams] = the<Timelines>();
  Stream*& busiest = busiest_streams[stream.gpu];
  if (busiest != nullptr && busiest != &stream) {
    busiest->clock.advance_to(busiest->clock.seconds() + gpu_seconds);
    Machine::current().estimate(stream.gpu).extend_to(busiest->clock.seconds());
  }
  queues[&stream].gpu_seconds += gpu_seconds;
  if (busiest == nullptr || queues[&stream].gpu_seconds > queues[busiest].gpu_seconds)
    busiest = &stream;
}

}  // namespace

void charge(Work& work, const pricing::Price& price, Launches launches) {
  const Lock lock;
  Stream& stream = work.stream();
  Queue& queue = the<Timelines>().queues[&stream];
  VectorClock& host = host_thread().clock;
  pay_for_launches(host, queue, launches.count);
  const double end =
      std::max({stream.clock.seconds(), host.seconds(), launches.not_before}) + price.seconds;
  work.end_at(end);
  queue.ends.insert(queue.ends.end(), launches.count, end);
  share_the_gpu(stream, price.gpu_share * price.seconds);

  Estimate& estimate = Machine::current().estimate(stream.gpu);
  estimate.extend_to(end);
  estimate.add(work.name(), launches.count, price);
}

}  // namespace simulator
