#include "tests/simulator/machine.h"

#include <execinfo.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <system_error>

namespace simulator {
namespace {

constexpr const char* kFileName = "machine";

struct flock lock_of_process(int process) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = process, .l_len = 1};
}

}  // namespace

void Machine::create(const std::filesystem::path& folder, const Specification& specification) {
  std::ofstream(folder / kFileName).close();
  std::filesystem::resize_file(folder / kFileName, sizeof(Shared));
  Machine(folder).shared_->specification = specification;
}

Machine::Machine(std::filesystem::path folder)
    : folder_(std::move(folder)),
      file_(::open((folder_ / kFileName).c_str(), O_RDWR | O_CLOEXEC)),
      shared_(static_cast<Shared*>(
          ::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0))) {
  if (shared_ == MAP_FAILED)
    throw std::system_error(errno, std::generic_category(), "cannot open the simulated machine");
}

Machine& Machine::current() {
  static Machine* const machine = [] {
    const char* folder = std::getenv(kFolderVariable);
    return new Machine(folder != nullptr ? folder : "");
  }();
  return *machine;
}

const pricing::Hardware* Machine::hardware() const {
  const int place = specification().hardware;
  return place < 0 ? nullptr : &pricing::all_hardware()[place];
}

std::string Machine::gpu_name() const {
  return "Simulated sm_" + std::to_string(specification().capability);
}

std::array<char, 16> Machine::uuid_bytes(int gpu) { return {static_cast<char>(0x50 + gpu)}; }

std::string Machine::uuid(int gpu) {
  return std::string("GPU-5") + "0123456789abcdef"[gpu] + "000000-0000-0000-0000-000000000000";
}

int Machine::process_index() {
  for (int process = 0; process_ < 0; ++process) {
    if (process == kMostProcesses)
      fault("more than ", kMostProcesses, " processes use the GPUs at once");
    struct flock lock = lock_of_process(process);
    if (::fcntl(file_, F_OFD_SETLK, &lock) != 0) continue;
    for (std::atomic<int64_t>& bytes : shared_->used[process]) bytes = 0;
    process_ = process;
  }
  return process_;
}

bool Machine::is_alive(int process) const {
  struct flock lock = lock_of_process(process);
  return process == process_ || (::fcntl(file_, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
}

int64_t Machine::used_bytes(int gpu) const {
  int64_t total = 0;
  for (int process = 0; process < kMostProcesses; ++process) {
    if (const int64_t bytes = shared_->used[process][gpu]; bytes > 0 && is_alive(process))
      total += bytes;
  }
  return total;
}

bool Machine::take_bytes(int gpu, int64_t bytes) {
  ::flock(file_, LOCK_EX);
  std::atomic<int64_t>& own = shared_->used[process_index()][gpu];
  const int64_t total = used_bytes(gpu) + bytes;
  const bool fits = total <= specification().memory;
  if (fits) {
    own += bytes;
    count(gpu, Count::kPeakBytes) = std::max<int64_t>(count(gpu, Count::kPeakBytes), total);
  }
  ::flock(file_, LOCK_UN);
  return fits;
}

void Machine::return_bytes(int gpu, int64_t bytes) { shared_->used[process_index()][gpu] -= bytes; }

const std::vector<int>& visible_gpus() {
  static const auto* const visible = [] {
    std::vector<int> all(Machine::current().specification().gpus);
    std::iota(all.begin(), all.end(), 0);
    const char* wanted = std::getenv("CUDA_VISIBLE_DEVICES");
    if (wanted == nullptr) return new std::vector(all);
    auto* named = new std::vector<int>;
    std::istringstream entries(wanted);
    for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
      const auto gpu = std::ranges::find_if(all, [&](int index) {
        return entry == std::to_string(index) ||
               (entry.starts_with("GPU-") && Machine::uuid(index).starts_with(entry));
      });
      if (gpu == all.end()) break;
      named->push_back(*gpu);
      all.erase(gpu);
    }
    return named;
  }();
  return *visible;
}

void report_fault(std::string_view what) {
  // The command may swallow its children's output.
  if (Machine::current().faults()++ == 0)
    std::ofstream(std::filesystem::path(std::getenv(kFolderVariable)) / kFirstFaultFile) << what;
  std::fprintf(stderr, "simulated-gpu: %.*s\n", static_cast<int>(what.size()), what.data());
  std::array<void*, 32> frames{};
  ::backtrace_symbols_fd(frames.data(), ::backtrace(frames.data(), frames.size()), STDERR_FILENO);
  std::_Exit(kFaultStatus);
}

}  // namespace simulator
