#include <ATen/Context.h>
#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <cstring>
#include <thread>

#include "core/cuda.h"
#include "core/device.h"

namespace zerotrain {
namespace {

class CudaEvent final : public Event {
 public:
  CudaEvent(const Stream& stream, c10::cuda::CUDAStream on,
            std::shared_ptr<Cancellation> cancellation)
      : Event(stream), cancellation_(std::move(cancellation)) {
    event_.record(on);
  }

  cudaEvent_t handle() const { return event_.event(); }

  // Polls, because cudaEventSynchronize cannot be interrupted when a peer dies.
  void wait() const override {
    // On a thread that has chosen no GPU, the query would open a context on GPU 0.
    const c10::cuda::CUDAGuard guard(event_.device_index());
    cudaError_t status = cudaSuccess;
    while ((status = cudaEventQuery(handle())) == cudaErrorNotReady) {
      (void)cudaGetLastError();  // or the next launch check could report "not ready"
      cancellation_->check();
      std::this_thread::yield();
    }
    check_cuda(status, "a kernel or copy on the GPU");
    cancellation_->check();  // an aborted collective also completes, with garbage
  }

 private:
  at::cuda::CUDAEvent event_;
  std::shared_ptr<Cancellation> cancellation_;
};

class CudaStream final : public Stream {
 public:
  CudaStream(c10::cuda::CUDAStream stream, std::shared_ptr<Cancellation> cancellation)
      : stream_(stream), cancellation_(std::move(cancellation)) {}

 private:
  EventPtr enqueue(std::vector<EventPtr> after, Work work) override {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    for (const EventPtr& event : after) {
      check_cuda(cudaStreamWaitEvent(stream_, dynamic_cast<const CudaEvent&>(*event).handle(), 0),
                 "cudaStreamWaitEvent");
    }
    work();
    return std::make_shared<CudaEvent>(*this, stream_, cancellation_);
  }

  c10::cuda::CUDAStream stream_;
  std::shared_ptr<Cancellation> cancellation_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const std::shared_ptr<Cancellation>& cancellation)
      : index_(static_cast<c10::DeviceIndex>(index)) {
    c10::cuda::set_device(index_);
    at::globalContext().lazyInitDevice(at::kCUDA);
    check_cuda(cudaGetDeviceProperties(&properties_, index), "cudaGetDeviceProperties");

    // Compute is the thread's current stream, so plain LibTorch calls are ordered with it. The
    // pool's streams are non-blocking; high priority lets a collective start beside a long GEMM.
    compute_ = std::make_unique<CudaStream>(c10::cuda::getCurrentCUDAStream(index_), cancellation);
    for (std::unique_ptr<Stream>* side : {&gather_, &reduce_, &upload_, &download_}) {
      *side = std::make_unique<CudaStream>(
          c10::cuda::getStreamFromPool(/*isHighPriority=*/true, index_), cancellation);
    }
  }

  at::Device aten() const override { return {at::kCUDA, index_}; }
  std::string description() const override { return properties_.name; }
  bool computes_in(DType dtype) const override {
    return dtype != DType::kBf16 || properties_.major >= 8;
  }

  // Not through LibTorch: it rounds pinned sizes up to a power of two, and hands out device memory
  // that the compute stream may still be using.
  std::shared_ptr<void> allocate(int64_t bytes, Memory memory) override {
    const c10::cuda::CUDAGuard guard(index_);
    const bool pinned = memory == Memory::kPinned;
    void* data = nullptr;
    const cudaError_t status =
        pinned ? cudaHostAlloc(&data, bytes, cudaHostAllocDefault) : cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      (void)cudaGetLastError();
      return nullptr;
    }
    check_cuda(status, pinned ? "cudaHostAlloc" : "cudaMalloc");

    std::shared_ptr<void> owner(data, [pinned, index = index_](void* allocated) {
      // A copy or a collective on a side stream may still be using it.
      const c10::cuda::CUDAGuard freeing(index);
      (void)cudaDeviceSynchronize();
      (void)(pinned ? cudaFreeHost(allocated) : cudaFree(allocated));
    });
    if (pinned) {
      std::memset(data, 0, bytes);
    } else {
      const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(index_);
      check_cuda(cudaMemsetAsync(data, 0, bytes, stream), "cudaMemsetAsync");
      check_cuda(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
    }
    return owner;
  }

 private:
  c10::DeviceIndex index_;
  cudaDeviceProp properties_{};
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int index,
                                         const std::shared_ptr<Cancellation>& cancellation) {
  return std::make_unique<CudaDevice>(index, cancellation);
}

int cuda_device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  (void)cudaGetLastError();
  return 0;
}

bool built_with_cuda() { return true; }

cudaStream_t current_cuda_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

void check_cuda(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw Error("{} failed: {}", what, cudaGetErrorString(status));
}

}  // namespace zerotrain
