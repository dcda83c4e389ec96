// What the small CUDA programs that test the simulator share.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <array>
#include <functional>
#include <thread>

constexpr size_t kBytes = 1 << 14;

inline char* on_device(size_t bytes = kBytes) {
  void* memory = nullptr;
  cudaMalloc(&memory, bytes);
  return static_cast<char*>(memory);
}

inline char* pinned(size_t bytes = kBytes) {
  void* memory = nullptr;
  cudaHostAlloc(&memory, bytes, cudaHostAllocDefault);
  return static_cast<char*>(memory);
}

inline cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  return stream;
}

inline cudaEvent_t mark(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  cudaEventRecord(event, stream);
  return event;
}

inline void copy(void* target, const void* source, cudaStream_t stream = nullptr,
                 size_t bytes = kBytes) {
  cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
}

using Communicators = std::array<ncclComm_t, 2>;

inline void on_two_ranks(const std::function<void(int rank, const Communicators&)>& run) {
  std::array<ncclUniqueId, 2> ids{};
  for (ncclUniqueId& id : ids) ncclGetUniqueId(&id);
  const auto be = [&](int rank) {
    cudaSetDevice(rank);
    Communicators communicators{};
    for (size_t i = 0; i < ids.size(); ++i) ncclCommInitRank(&communicators[i], 2, ids[i], rank);
    run(rank, communicators);
  };
  const std::jthread other(be, 1);
  be(0);
}
