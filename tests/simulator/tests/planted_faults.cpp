// planted_faults NAME planted|sound: a small CUDA program with one fault, or with the fault mended.
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <nccl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <thread>

#include "tests/simulator/tests/cuda_helpers.h"

namespace {

bool sound = false;

void look_at(const char* byte) { (void)+*static_cast<const volatile char*>(byte); }

void on_two_streams(bool first_writes, bool second_writes) {
  char* shared = on_device();
  const auto use = [&](bool writes, cudaStream_t stream) {
    writes ? copy(shared, on_device(), stream) : copy(on_device(), shared, stream);
  };
  const std::array streams = {new_stream(), new_stream()};
  use(first_writes, streams[0]);
  if (sound) cudaStreamWaitEvent(streams[1], mark(streams[0]), 0);
  use(second_writes, streams[1]);
}

void wait_for_an_earlier_event() {
  char* shared = on_device();
  const std::array streams = {new_stream(), new_stream()};
  cudaEvent_t before = mark(streams[0]);
  copy(shared, on_device(), streams[0]);
  cudaStreamWaitEvent(streams[1], sound ? mark(streams[0]) : before, 0);
  copy(on_device(), shared, streams[1]);
}

void read_device_memory() {
  std::array<char, kBytes> own{};
  if (sound) copy(own.data(), on_device());
  look_at(sound ? own.data() : on_device());
}

void with_pinned_in_flight(bool downloads, const std::function<void(char*)>& access) {
  char* memory = pinned();
  downloads ? copy(memory, on_device()) : copy(on_device(), memory);
  if (sound) cudaStreamSynchronize(nullptr);
  access(memory + kBytes / 2);
}

// The first thread has waited for the copy, and only luck tells the second so.
void rely_on_another_threads_wait() {
  char* memory = pinned();
  std::atomic<bool> done = false;
  std::jthread copier([&] {
    copy(memory, on_device());
    cudaStreamSynchronize(nullptr);
    done = true;
  });
  while (!done) std::this_thread::yield();
  if (sound) copier.join();
  look_at(memory);
}

void use_another_gpus_memory() {
  char* of_gpu_0 = on_device();
  cudaSetDevice(sound ? 0 : 1);
  cudaMemsetAsync(of_gpu_0, 0, kBytes, nullptr);
}

void use_freed_memory() {
  char* memory = on_device();
  if (!sound) cudaFree(memory);
  cudaMemsetAsync(memory, 0, kBytes, nullptr);
}

void all_reduce(ncclComm_t communicator, size_t count = 8, ncclDataType_t type = ncclFloat32) {
  char* values = on_device();
  ncclAllReduce(values, values, count, type, ncclSum, communicator, new_stream());
}

// Rank 1 of a sound program does what rank 0 does.
std::function<void()> differing(
    const std::function<void(bool differs, const Communicators&)>& run) {
  return [=] { on_two_ranks([&](int rank, const auto& all) { run(rank == 1 && !sound, all); }); };
}

void abort_stuck_communicators(int rank, const Communicators& communicators) {
  if (rank == 0) {
    for (ncclComm_t communicator : communicators) all_reduce(communicator);
  }
  if (sound) ncclGroupStart();
  for (ncclComm_t communicator : communicators) ncclCommAbort(communicator);
  if (sound) ncclGroupEnd();
}

void call_what_is_not_simulated() {
  void* memory = nullptr;
  sound ? cudaMalloc(&memory, kBytes) : cudaMallocManaged(&memory, kBytes, cudaMemAttachGlobal);
}

void launch_an_unknown_kernel() {
  if (!sound) cudaLaunchKernel(&sound, dim3(1), dim3(1), nullptr, 0, nullptr);
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, std::function<void()>> programs = {
      {"read-after-write", [] { on_two_streams(true, false); }},
      {"write-after-read", [] { on_two_streams(false, true); }},
      {"write-after-write", [] { on_two_streams(true, true); }},
      {"earlier-event", wait_for_an_earlier_event},
      {"device-memory", read_device_memory},
      {"pinned-read", [] { with_pinned_in_flight(true, look_at); }},
      {"pinned-write", [] { with_pinned_in_flight(false, [](char* byte) { *byte = 1; }); }},
      {"pinned-system-call",
       [] {
         with_pinned_in_flight(false, [](char* byte) {
           if (::read(::open("/dev/zero", O_RDONLY), byte, 1) != 1) std::abort();
         });
       }},
      {"another-thread", rely_on_another_threads_wait},
      {"another-gpu", use_another_gpus_memory},
      {"freed", use_freed_memory},
      {"overrun", [] { cudaMemsetAsync(on_device(), 0, kBytes + (sound ? 0 : 1), nullptr); }},
      {"other-count",
       differing([](bool differs, const auto& all) { all_reduce(all[0], differs ? 9 : 8); })},
      {"other-type", differing([](bool differs, const auto& all) {
         all_reduce(all[0], 8, differs ? ncclFloat16 : ncclBfloat16);
       })},
      {"other-order", differing([](bool differs, const auto& all) {
         all_reduce(all[differs ? 1 : 0]);
         all_reduce(all[differs ? 0 : 1]);
       })},
      {"left-out", differing([](bool differs, const auto& all) {
         if (!differs) all_reduce(all[0]);
         ncclCommDestroy(all[0]);
       })},
      {"aborts-one-by-one", [] { on_two_ranks(abort_stuck_communicators); }},
      {"unknown-call", call_what_is_not_simulated},
      {"unknown-kernel", launch_an_unknown_kernel}};
  if (argc != 3 || !programs.contains(argv[1])) return 2;
  sound = std::string(argv[2]) == "sound";
  programs.at(argv[1])();
  return cudaGetLastError();
}
