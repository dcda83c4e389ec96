// timed_programs NAME: a small CUDA program whose time follows from the prices of its parts.
#include <map>
#include <string>

#include "tests/simulator/tests/cuda_helpers.h"

namespace {

// On an H100, a fill and an upload take about equally long.
void fill(cudaStream_t stream = nullptr) {
  constexpr size_t kSize = size_t{1} << 30;
  cudaMemsetAsync(on_device(kSize), 0, kSize, stream);
}

void upload(cudaStream_t stream) {
  constexpr size_t kSize = size_t{16} << 20;
  copy(on_device(kSize), pinned(kSize), stream, kSize);
}

void launch_small_fills(int count) {
  char* memory = on_device();
  for (int i = 0; i < count; ++i) cudaMemsetAsync(memory, 0, 1, nullptr);
}

void fill_and_upload(const std::function<void(cudaStream_t first, cudaStream_t second)>& between) {
  const std::array streams = {new_stream(), new_stream()};
  fill(streams[0]);
  between(streams[0], streams[1]);
  upload(streams[1]);
}

void all_reduce_with_a_late_rank(int rank, const Communicators& communicators) {
  constexpr size_t kCount = size_t{1} << 26;
  if (rank == 1) fill();
  char* values = on_device(4 * kCount);
  ncclAllReduce(values, values, kCount, ncclFloat32, ncclSum, communicators[0], nullptr);
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, std::function<void()>> programs = {
      {"overlap", [] { fill_and_upload([](auto, auto) {}); }},
      {"stream-wait",
       [] {
         fill_and_upload(
             [](auto first, auto second) { cudaStreamWaitEvent(second, mark(first), 0); });
       }},
      {"host-wait",
       [] { fill_and_upload([](auto first, auto) { cudaStreamSynchronize(first); }); }},
      {"thread-wait",
       [] {
         fill_and_upload(
             [](auto first, auto) { std::thread(cudaStreamSynchronize, first).join(); });
       }},
      {"two-kernels", [] { fill(new_stream()), fill(new_stream()); }},
      {"launches", [] { launch_small_fills(1000); }},
      {"late-rank", [] { on_two_ranks(all_reduce_with_a_late_rank); }}};
  if (argc != 2 || !programs.contains(argv[1])) return 2;
  programs.at(argv[1])();
  return cudaGetLastError();
}
