#include "device/cuda_streams.h"

#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <nvtx3/nvToolsExt.h>

#include <thread>

#include "device/cuda.h"
#include "device/host_streams.h"

namespace zerotrain {
namespace {

// A point in a CUDA stream.
class Mark {
 public:
  explicit Mark(c10::cuda::CUDAStream stream, unsigned flags = cudaEventDisableTiming)
      : event_(flags) {
    event_.record(stream);
  }

  cudaEvent_t handle() const { return event_.event(); }

  bool passed() const {
    // On a thread that has chosen no GPU, the query would open a context on GPU 0.
    const c10::cuda::CUDAGuard guard(event_.device_index());
    const cudaError_t status = cudaEventQuery(handle());
    if (status == cudaErrorNotReady) {
      (void)cudaGetLastError();  // or the next launch check could report "not ready"
      return false;
    }
    check_cuda(status, "a kernel or copy on the GPU");
    return true;
  }

  // This polls, because cudaEventSynchronize cannot be interrupted when a peer dies. A long wait
  // sleeps, and leaves its core to the CPU optimizer.
  void wait(const Cancellation& cancellation) const {
    for (const double start = seconds_now(); !passed();) {
      cancellation.poll();
      seconds_now() - start < 1e-3 ? std::this_thread::yield()
                                   : std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    cancellation.check();  // an aborted collective also completes, with garbage
    cancellation.advance();
  }

 private:
  at::cuda::CUDAEvent event_;
};

class CudaEvent final : public Event {
 public:
  CudaEvent(const Stream& stream, c10::cuda::CUDAStream on,
            std::shared_ptr<Cancellation> cancellation)
      : Event(stream), mark_(on), cancellation_(std::move(cancellation)) {}

  cudaEvent_t handle() const { return mark_.handle(); }
  void wait() const override { mark_.wait(*cancellation_); }
  bool done() const override { return mark_.passed(); }

 private:
  Mark mark_;
  std::shared_ptr<Cancellation> cancellation_;
};

// Converts a GPU's timestamps to the host's clock. CUDA gives only the time between two events, as
// a float, so the event to measure from is renewed every second.
class GpuClock {
 public:
  Stamp stamp(c10::cuda::CUDAStream stream, const Cancellation& cancellation) {
    if (!origin_ || seconds_now() - origin_time_ > 1) {
      if (!idle_) idle_ = c10::cuda::getStreamFromPool(false, stream.device_index());
      origin_ = std::make_shared<Mark>(*idle_, cudaEventDefault);
      origin_->wait(cancellation);
      origin_time_ = seconds_now();
    }
    return [origin = origin_, origin_time = origin_time_,
            mark = std::make_shared<Mark>(stream, cudaEventDefault)] {
      float milliseconds = 0;
      check_cuda(cudaEventElapsedTime(&milliseconds, origin->handle(), mark->handle()),
                 "cudaEventElapsedTime");
      return origin_time + milliseconds / 1e3;
    };
  }

 private:
  std::optional<c10::cuda::CUDAStream> idle_;
  std::shared_ptr<Mark> origin_;
  double origin_time_ = 0;
};

class CudaStream final : public Stream {
 public:
  CudaStream(Lane lane, c10::cuda::CUDAStream stream, std::shared_ptr<Cancellation> cancellation)
      : Stream(lane), stream_(stream), cancellation_(std::move(cancellation)) {}

 private:
  EventPtr enqueue(Task task) override {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    nvtxRangePushA(task.label.name);
    const auto end_range = c10::make_scope_exit([] { nvtxRangePop(); });
    task.run([this](const Event& event) { follow(event); },
             [this] { return clock_.stamp(stream_, *cancellation_); });
    return std::make_shared<CudaEvent>(*this, stream_, cancellation_);
  }

  void follow(const Event& event) const {
    const auto* on_gpu = dynamic_cast<const CudaEvent*>(&event);
    if (on_gpu == nullptr) return event.wait();
    check_cuda(cudaStreamWaitEvent(stream_, on_gpu->handle(), 0), "cudaStreamWaitEvent");
  }

  c10::cuda::CUDAStream stream_;
  std::shared_ptr<Cancellation> cancellation_;
  GpuClock clock_;
};

}  // namespace

std::unique_ptr<Stream> make_cuda_stream(Lane lane, c10::cuda::CUDAStream stream,
                                         std::shared_ptr<Cancellation> cancellation) {
  return std::make_unique<CudaStream>(lane, stream, std::move(cancellation));
}

std::unique_ptr<Stream> make_cuda_copy_stream(Lane lane, c10::cuda::CUDAStream stream,
                                              std::shared_ptr<Cancellation> cancellation) {
  const auto run = [stream, cancellation = std::move(cancellation)](const Stream::Work& work) {
    const c10::cuda::CUDAStreamGuard guard(stream);
    work();
    Mark(stream).wait(*cancellation);
  };
  return make_worker_stream(lane, {.run = run});
}

}  // namespace zerotrain
