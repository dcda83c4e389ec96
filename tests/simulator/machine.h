// The simulated host: its GPUs, and what all the processes of one command have done on them. It
// lies in a file that each process maps, so the counts outlive a process that is killed.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "tests/simulator/clock/estimate.h"

namespace simulator {

constexpr int kMostGpus = 16;
constexpr int kFaultStatus = 70;
constexpr const char* kFolderVariable = "SIMULATED_GPU_FOLDER";
constexpr const char* kFirstFaultFile = "first-fault";
constexpr const char* kDriverVersion = "580.0";

struct Specification {
  int gpus = 1;
  int capability = 80;
  int64_t memory = int64_t{80} << 30;
  bool values = true;
  int hardware = -1;  // the place in pricing::all_hardware() of the GPU whose time is estimated
};

enum class Count : uint8_t {
  kKernelLaunches,
  kGemms,
  kGemmFlops,
  kUnalignedGemms,
  kCudnnPlans,
  kOtherBytes,
  kHostWaits,
  kPageableCopies,
  kCollectiveBytes,
  kPeakBytes,
  kRaces,
};
constexpr std::array kCountNames = {
    "kernel_launches",  "gemms",       "gemm_flops", "unaligned_gemms",
    "cudnn_plans",      "other_bytes", "host_waits", "pageable_copies",
    "collective_bytes", "peak_bytes",  "races"};

class Machine {
 public:
  static void create(const std::filesystem::path& folder, const Specification& specification);
  explicit Machine(std::filesystem::path folder);
  // The machine that this process runs on.
  static Machine& current();

  const std::filesystem::path& folder() const { return folder_; }
  const Specification& specification() const { return shared_->specification; }
  // Null if no time is estimated.
  const pricing::Hardware* hardware() const;
  std::string gpu_name() const;
  static std::array<char, 16> uuid_bytes(int gpu);
  static std::string uuid(int gpu);

  std::atomic<int64_t>& count(int gpu, Count which) const {
    return shared_->counts.at(gpu).at(static_cast<size_t>(which));
  }
  Estimate& estimate(int gpu) const { return shared_->estimates.at(gpu); }
  std::atomic<int>& faults() const { return shared_->faults; }

  // A process keeps its index for as long as it lives, however it ends.
  int process_index();
  bool is_alive(int process) const;

  // The memory that all living processes have allocated on a GPU.
  int64_t used_bytes(int gpu) const;
  // Returns false if the GPU has too little free memory.
  bool take_bytes(int gpu, int64_t bytes);
  void return_bytes(int gpu, int64_t bytes);

 private:
  static constexpr int kMostProcesses = 256;

  struct Shared {
    Specification specification;
    std::array<std::array<std::atomic<int64_t>, kCountNames.size()>, kMostGpus> counts;
    std::array<std::array<std::atomic<int64_t>, kMostGpus>, kMostProcesses> used;
    std::atomic<int> faults;
    std::array<Estimate, kMostGpus> estimates;
  };

  std::filesystem::path folder_;
  int file_;
  Shared* shared_;
  int process_ = -1;
};

// The GPUs that CUDA_VISIBLE_DEVICES leaves, in its order.
const std::vector<int>& visible_gpus();

// Reports what would have gone wrong on a real GPU, with a backtrace, and ends the process.
[[noreturn]] void report_fault(std::string_view what);

template <class... Parts>
[[noreturn]] void fault(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  report_fault(text.str());
}

}  // namespace simulator
