#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <thread>

#include "device/cuda.h"
#include "device/cuda_streams.h"
#include "device/device.h"
#include "device/gpus.h"
#include "device/host_streams.h"

namespace zerotrain {
namespace {

// NVRTC, which compiles some of LibTorch's operators, opens its builtins by name. In pip's wheels
// they lie beside it, where the loader does not look.
void load_nvrtc_builtins() {
  Dl_info nvrtc{};
  if (::dladdr(::dlsym(RTLD_DEFAULT, "nvrtcVersion"), &nvrtc) == 0) return;
  for (const auto& file :
       std::filesystem::directory_iterator(std::filesystem::path(nvrtc.dli_fname).parent_path())) {
    if (file.path().filename().string().starts_with("libnvrtc-builtins.so."))
      ::dlopen(file.path().c_str(), RTLD_LAZY);
  }
}

// Loading libtorch_cuda.so registers ATen's CUDA operators. That takes longer than all else at
// start-up, so it is put off until a GPU is wanted. zerotrain's shared library links
// libtorch_cuda.so instead.
void load_cuda_operators() {
  if (::dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_GLOBAL) == nullptr)
    throw Error("cannot load LibTorch's CUDA operators: {}", ::dlerror());
  if (!at::detail::getCUDAHooks().isBuilt()) {
    throw Error(
        "LibTorch was asked about GPUs before its CUDA operators were loaded. Open the GPU first, "
        "or preload libtorch_cuda.so");
  }
  load_nvrtc_builtins();
}

// Waits for the streams to finish before memory is freed, since a collective may still be using it.
// After a failure they may never finish, if NCCL's abort hangs. The memory is then leaked, so that
// the rank can exit.
class Drain {
 public:
  Drain(std::vector<cudaStream_t> streams, std::shared_ptr<Cancellation> cancellation)
      : streams_(std::move(streams)), cancellation_(std::move(cancellation)) {}

  bool wait() {
    constexpr double kSecondsAfterAFailure = 2;
    double last_healthy = seconds_now();
    for (cudaStream_t stream : streams_) {
      while (!given_up_ && cudaStreamQuery(stream) == cudaErrorNotReady) {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
        if (!cancellation_->cancelled()) last_healthy = seconds_now();
        if (seconds_now() - last_healthy > kSecondsAfterAFailure) given_up_ = true;
      }
    }
    (void)cudaGetLastError();  // or the next launch check could report "not ready"
    return !given_up_;
  }

 private:
  std::vector<cudaStream_t> streams_;
  std::shared_ptr<Cancellation> cancellation_;
  std::atomic<bool> given_up_ = false;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const std::shared_ptr<Cancellation>& cancellation)
      : index_(static_cast<c10::DeviceIndex>(index)) {
    load_cuda_operators();
    c10::cuda::set_device(index_);
    at::globalContext().lazyInitDevice(at::kCUDA);
    // A weight's gradient sums over all tokens, and cuBLAS may split that sum and round the parts.
    at::globalContext().setAllowBF16ReductionCuBLAS(false);
    at::globalContext().setAllowFP16ReductionCuBLAS(false);
    check_cuda(cudaGetDeviceProperties(&properties_, index), "cudaGetDeviceProperties");

    // Compute is the thread's current stream, so plain LibTorch calls are ordered with it. The
    // pool's streams are non-blocking; high priority lets a collective start beside a long GEMM.
    std::vector<cudaStream_t> streams = {c10::cuda::getCurrentCUDAStream()};
    const auto side = [&] {
      const auto stream = c10::cuda::getStreamFromPool(/*isHighPriority=*/true, index_);
      streams.push_back(stream);
      return stream;
    };
    set_stream(Lane::kCompute,
               make_cuda_stream(Lane::kCompute, c10::cuda::getCurrentCUDAStream(), cancellation));
    for (const Lane lane : {Lane::kGather, Lane::kReduce, Lane::kDirectCopy})
      set_stream(lane, make_cuda_stream(lane, side(), cancellation));
    for (const Lane lane : {Lane::kUpload, Lane::kDownload})
      set_stream(lane, make_cuda_copy_stream(lane, side(), cancellation));
    set_stream(Lane::kHost, make_worker_stream(Lane::kHost, {.threads = at::get_num_threads()}));
    for (const Lane lane : {Lane::kDiskRead, Lane::kDiskWrite})
      set_stream(lane, make_worker_stream(lane));
    drain_ = std::make_shared<Drain>(std::move(streams), cancellation);
  }

  at::Device aten() const override { return {at::kCUDA, index_}; }
  DeviceKind kind() const override {
    return {.name = properties_.name,
            .gpu = true,
            .has_bf16 = properties_.major >= 8,
            .has_fp8 = 10 * properties_.major + properties_.minor >= 89,
            .uuid = gpu_uuid_text(properties_.uuid.bytes),
            .major_capability = properties_.major,
            .shared_memory_bytes = static_cast<int64_t>(properties_.sharedMemPerBlockOptin)};
  }

  // This bypasses LibTorch's allocator, which hands out memory that the compute stream may still be
  // using.
  std::shared_ptr<void> allocate(int64_t bytes) override {
    const c10::cuda::CUDAGuard guard(index_);
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) return forget_error();
    check_cuda(status, "cudaMalloc");
    peak_allocated_ = std::max(peak_allocated_, *allocated_ += bytes);
    std::shared_ptr<void> owner = own(data, [bytes, allocated = allocated_](void* memory) {
      *allocated -= bytes;
      return cudaFree(memory);
    });
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(index_);
    check_cuda(cudaMemsetAsync(data, 0, bytes, stream), "cudaMemsetAsync");
    check_cuda(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
    return owner;
  }

  // This bypasses LibTorch's pinned allocator, which rounds the size up to a power of two.
  std::shared_ptr<void> allocate_pinned(int64_t bytes) override {
    const c10::cuda::CUDAGuard guard(index_);
    void* data = nullptr;
    if (cudaHostAlloc(&data, bytes, cudaHostAllocDefault) != cudaSuccess) return forget_error();
    std::memset(data, 0, bytes);
    return own(data, cudaFreeHost);
  }

  int64_t free_bytes() const override {
    const c10::cuda::CUDAGuard guard(index_);
    size_t free = 0;
    size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    return static_cast<int64_t>(free);
  }

  void release_cached_memory() override { c10::cuda::CUDACachingAllocator::emptyCache(); }

  int64_t peak_bytes() const override {
    constexpr auto kAllPools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return peak_allocated_ +
           c10::cuda::CUDACachingAllocator::getDeviceStats(index_).reserved_bytes[kAllPools].peak;
  }

 private:
  // Clears CUDA's last error, which the next launch check would otherwise report.
  static std::nullptr_t forget_error() {
    (void)cudaGetLastError();
    return nullptr;
  }

  std::shared_ptr<void> own(void* data, const std::function<cudaError_t(void*)>& release) const {
    return {data, [release, index = index_, drain = drain_](void* memory) {
              const c10::cuda::CUDAGuard guard(index);
              if (drain->wait()) (void)release(memory);
            }};
  }

  c10::DeviceIndex index_;
  cudaDeviceProp properties_{};
  std::shared_ptr<Drain> drain_;
  std::shared_ptr<std::atomic<int64_t>> allocated_ = std::make_shared<std::atomic<int64_t>>();
  int64_t peak_allocated_ = 0;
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

std::optional<std::string> cuda_version() {
  int version = CUDART_VERSION;
  (void)cudaRuntimeGetVersion(&version);
  return formatted("{}.{}", version / 1000, version % 1000 / 10);
}

cudaStream_t current_cuda_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

void check_cuda(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw Error("{} failed: {}", what, cudaGetErrorString(status));
}

}  // namespace zerotrain
