#include "tests/simulator/clock/compiled_kernels.h"

#include <fstream>
#include <tuple>

namespace simulator {
namespace {

constexpr unsigned kWarp = 32;
constexpr double kFlopsOfMma = 2 * 16 * 8 * 16;

// Opens a file of the build folder, whose bin/ holds the simulator's library.
std::ifstream open_built(const std::string& name) {
  const auto library = std::filesystem::read_symlink(Machine::current().folder() / "libcuda.so.1");
  const auto path = library.parent_path().parent_path() / name;
  std::ifstream file(path);
  if (!file) fault("the clock needs ", path, "; build the target simulator");
  return file;
}

struct Programs : std::map<std::string, ptx::Kernel> {
  Programs() {
    std::ifstream text = open_built("own_kernels.ptx");
    ptx::read_kernels(text).swap(*this);
  }
};

// Reads a line such as "Used 86 registers, used 1 barriers, 32 bytes smem" in ptxas' report.
// There are reports only for capabilities 8.0 and 9.0, and the nearer one serves.
void read_resources(const std::string& name, int capability, pricing::CompiledKernel& kernel) {
  std::ifstream report = open_built(capability < 90 ? "own_kernels.sm_80" : "own_kernels.sm_90");
  std::string word;
  while (report >> word && word != "'" + name + "'") {
  }
  while (report >> word && word != "Used") {
  }
  std::string rest;
  if (!(report >> kernel.registers) || !std::getline(report, rest))
    fault("ptxas' report does not have ", name, "; build the target simulator");
  if (const size_t end = rest.find(" bytes smem"); end != std::string::npos)
    kernel.shared_bytes += std::stoi(rest.substr(rest.rfind(',', end) + 1));
}

// Neighbouring threads' addresses say how many cache lines a warp's access touches.
double cache_lines_of_warp(const ThreadTrace& thread, const ThreadTrace& neighbour) {
  double lines = 0;
  for (const auto& [instruction, own] : thread.accesses) {
    const auto other = neighbour.accesses.find(instruction);
    const int64_t stride =
        other != neighbour.accesses.end() ? other->second.first_address - own.first_address : 0;
    lines += own.count * std::clamp<double>(kWarp * std::abs(stride) / 128.0, 1, kWarp);
  }
  return lines;
}

// The first thread of each warp stands for its warp.
pricing::CompiledKernel trace_block(const KernelLaunch& launch, std::span<const Region> arrays,
                                    const pricing::Hardware& gpu) {
  pricing::CompiledKernel kernel{.blocks = launch.blocks,
                                 .threads = static_cast<int>(launch.threads),
                                 .shared_bytes = static_cast<int64_t>(launch.shared_bytes)};
  read_resources(launch.mangled_name, gpu.capability, kernel);
  const ptx::Kernel& program = the<Programs>().at(launch.mangled_name);
  for (unsigned first = 0; first < launch.threads; first += kWarp) {
    const ThreadTrace thread = trace_thread(program, launch, first, arrays, gpu.memory);
    kernel.cycles = std::max<double>(kernel.cycles, thread.cycles);
    kernel.instructions += thread.instructions;
    kernel.tensor_flops += thread.mmas * kFlopsOfMma;
    kernel.cache_lines += kWarp * thread.shared_bytes / 128.0;
    kernel.cache_lines +=
        cache_lines_of_warp(thread, trace_thread(program, launch, first + 1, arrays, gpu.memory));
  }
  return kernel;
}

// Launches of a kernel with the same grid and the same sizes of arrays are traced only once.
using LaunchKey = std::tuple<const char*, unsigned, std::vector<size_t>>;
struct TracedLaunches : std::map<LaunchKey, pricing::CompiledKernel> {};

}  // namespace

pricing::CompiledKernel describe_launch(const KernelLaunch& launch, std::span<const Region> arrays,
                                        int64_t bytes, const pricing::Hardware& gpu) {
  std::vector<size_t> sizes;
  for (const Region& array : arrays) sizes.push_back(array.bytes);
  const Lock lock;
  const auto [entry, is_new] =
      the<TracedLaunches>().try_emplace({launch.mangled_name, launch.blocks, sizes});
  if (is_new) entry->second = trace_block(launch, arrays, gpu);
  entry->second.bytes = bytes;
  return entry->second;
}

}  // namespace simulator
