// The CUDA runtime: streams and events.
#include <chrono>

#include "tests/simulator/gpu/host_threads.h"
#include "tests/simulator/libraries/cudart.h"

struct CUevent_st {
  int gpu = 0;
  unsigned flags = 0;
  simulator::VectorClock clock;
  std::chrono::steady_clock::time_point time;
};

namespace simulator {
namespace {

// Work ends as late as it may, or a glance at an event would hide a missing wait. An event has
// passed only for a thread that asks again and again, with no work of its own between.
cudaError_t poll(const void* subject, const VectorClock& clock, int gpu) {
  constexpr int kPollsOfAWait = 4;
  thread_local struct {
    const void* subject = nullptr;
    int64_t launches = 0;
    int count = 0;
  } polls;

  const Lock lock;
  if (host_thread().clock.knows(clock)) return cudaSuccess;
  if (polls.subject != subject || polls.launches != host_thread().launches)
    polls = {subject, host_thread().launches};
  if (++polls.count < kPollsOfAWait || is_stalled(clock)) return cudaErrorNotReady;
  polls = {};
  wait_for(clock, gpu);
  return cudaSuccess;
}

template <class Subject>
cudaError_t synchronize(const Subject& subject) {
  const VectorClock clock = [&] {
    const Lock lock;
    return subject.clock;
  }();
  wait_for(clock, subject.gpu);
  return cudaSuccess;
}

}  // namespace
}  // namespace simulator

using namespace simulator;

cudaError_t cudaDeviceSynchronize() {
  wait_for(clock_of_gpu(current_gpu()), current_gpu());
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking)
    fault("a stream that blocks the default one is not simulated");
  *stream = new_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize(stream_of(stream)); }

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  const Stream& stream = stream_of(handle);
  return poll(&stream, stream.clock, stream.gpu);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Lock lock;
  stream_of(stream).clock.learn(event->clock);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{current_gpu(), flags};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const Lock lock;
  Stream& stream = stream_of(handle);
  if (stream.gpu != event->gpu) return fail(cudaErrorInvalidResourceHandle);
  stream.clock.learn(host_thread().clock);
  event->clock = stream.clock;
  event->time = std::chrono::steady_clock::now();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return poll(event, event->clock, event->gpu); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronize(*event); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock;
  for (const CUevent_st* event : {start, end}) {
    if ((event->flags & cudaEventDisableTiming) != 0) return fail(cudaErrorInvalidResourceHandle);
    if (!host_thread().clock.knows(event->clock)) return cudaErrorNotReady;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}
