// The shared-memory backend beside Gloo, in turn, on two CPU ranks.
#include <ATen/Parallel.h>

#include <iostream>

#include "comm/job/cores.h"
#include "comm/mesh.h"
#include "device/memory_tracker.h"
#include "runtime/launch/launcher.h"

namespace zerotrain {
namespace {

constexpr int kTurns = 9;

// The median rate of each mesh, in GB/s of the unsharded buffer.
std::array<double, 2> rates(std::array<Mesh, 2>& meshes, Device& device, const Buffer& unsharded,
                            bool gathers) {
  std::array<std::vector<double>, 2> times;
  for (int turn = 0; turn < 2 * kTurns; ++turn) {
    Communicator& ranks = meshes[turn % 2].state().gather;
    const Buffer shard = unsharded.slice(even_share(unsharded.size(), ranks.size(), ranks.rank()));
    meshes[0].state().gather.barrier(device);
    const double start = seconds_now();
    gathers ? ranks.all_gather(unsharded, shard) : ranks.reduce_scatter(shard, unsharded);
    unsharded.wait();
    times[turn % 2].push_back(seconds_now() - start);
  }
  std::array<double, 2> result{};
  for (size_t i = 0; i < 2; ++i) {
    std::ranges::sort(times[i]);
    result[i] = 1e-9 * static_cast<double>(unsharded.bytes()) / times[i][kTurns / 2];
  }
  return result;
}

void run_rank(Job& job) {
  bind_to(share_of_cores(job).cores);
  at::set_num_threads(1);
  const std::unique_ptr<Device> device = make_cpu_device();
  Log log;
  MemoryTracker memory_tracker(*device, log);
  std::array<Mesh, 2> meshes = {Mesh(job, *device, {.backend = Backend::kSharedMemory}),
                                Mesh(job, *device, {.backend = Backend::kGloo})};
  std::string table = "| bf16 | | shared memory | Gloo | |\n|---|---|---|---|---|\n";
  // SmolLM2-135M's layer and its embedding.
  for (const int64_t count : {3'540'096, 28'311'552}) {
    const Buffer unsharded = memory_tracker.allocate({.count = count, .dtype = DType::kBf16});
    for (const bool gathers : {true, false}) {
      const auto [shared, gloo] = rates(meshes, *device, unsharded, gathers);
      table += formatted("| {} | {} | {:.1f} GB/s | {:.2f} GB/s | {:.1f}x |\n",
                         gathers ? "all-gather" : "reduce-scatter", human_bytes(unsharded.bytes()),
                         shared, gloo, shared / gloo);
    }
  }
  if (job.rank() == 0) std::cout << table;
}

}  // namespace
}  // namespace zerotrain

int main(int /*argc*/, char** argv) {
  if (const auto membership = zerotrain::Membership::from_environment()) {
    zerotrain::Job job(*membership);
    zerotrain::run_rank(job);
    return 0;
  }
  zerotrain::Observer unheard;
  const auto failure = zerotrain::launch_ranks({"/proc/self/exe", {argv[0]}, 2}, unheard);
  if (failure) std::cerr << failure->message << '\n';
  return failure ? 1 : 0;
}
