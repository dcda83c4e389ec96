// simulated_gpu: runs a command on simulated GPUs. docs/development/simulated-gpus.md is its
// manual.
#include <CLI/CLI.hpp>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <iostream>

#include "tests/simulator/machine.h"

namespace simulator {
namespace {

namespace fs = std::filesystem;

std::atomic<pid_t> child = 0;

// The terminal signals the command itself, and one Ctrl-C must not reach it as two.
void pass_on(int signal, siginfo_t* origin, void* /*context*/) {
  if (child > 0 && origin->si_code != SI_KERNEL) ::kill(child, signal);
}

// A temporary folder with the machine's file, and with our programs and libraries under NVIDIA's
// names.
class Folder {
 public:
  Folder() {
    std::string name = fs::temp_directory_path() / "simulated-gpu-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr)
      throw std::system_error(errno, std::generic_category(), "cannot create " + name);
    path_ = name;
    const fs::path built = fs::read_symlink("/proc/self/exe").parent_path();
    for (const char* library : {"libcuda.so.1", "libnvidia-ml.so.1"})
      fs::create_symlink(built / "libsimulated_gpus.so", path_ / library);
    fs::create_symlink(built / "libsimulated_operators.so", path_ / "libsimulated_operators.so");
    fs::create_symlink(built / "simulated_nvidia_smi", path_ / "nvidia-smi");
  }
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

void put_first(const char* variable, const std::string& entry) {
  const char* rest = std::getenv(variable);
  ::setenv(variable, (rest != nullptr && *rest != '\0' ? entry + ":" + rest : entry).c_str(), 1);
}

// Returns the command's exit status, as a shell would.
int run(std::vector<std::string> command, const fs::path& folder) {
  ::setenv(kFolderVariable, folder.c_str(), 1);
  put_first("PATH", folder);
  put_first("LD_LIBRARY_PATH", folder);
  put_first("LD_PRELOAD", folder / "libcuda.so.1");
  ::setenv("OMP_WAIT_POLICY", "passive", 0);  // ranks share the cores that do their GPUs' work

  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  pid_t started = 0;
  if (const int error =
          ::posix_spawnp(&started, arguments[0], nullptr, nullptr, arguments.data(), environ)) {
    std::cerr << "simulated-gpu: cannot run " << command[0] << ": " << std::strerror(error) << '\n';
    return 127;
  }
  child = started;
  struct sigaction passing{};
  passing.sa_sigaction = pass_on;
  passing.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) ::sigaction(signal, &passing, nullptr);
  int status = 0;
  ::waitpid(started, &status, 0);
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

void write_report(std::ostream& out, const Machine& machine) {
  for (int gpu = 0; gpu < machine.specification().gpus; ++gpu) {
    out << (gpu == 0 ? "[\n  " : ",\n  ");
    for (size_t i = 0; i < kCountNames.size(); ++i) {
      out << (i == 0 ? "{\"" : ", \"") << kCountNames[i]
          << "\": " << machine.count(gpu, static_cast<Count>(i));
    }
    if (machine.hardware() != nullptr) machine.estimate(gpu).write(out << ", ");
    out << '}';
  }
  out << "\n]\n" << std::flush;
}

int simulate(const Specification& specification, const std::vector<std::string>& command,
             const std::string& report_name) {
  std::ofstream report;
  const auto check_report = [&] {
    if (!report) throw std::system_error(errno, std::generic_category(), report_name);
  };
  if (!report_name.empty()) report.open(report_name);
  check_report();

  const Folder folder;
  Machine::create(folder.path(), specification);
  const int status = run(command, folder.path());
  const Machine machine(folder.path());
  if (report.is_open()) write_report(report, machine);
  check_report();
  if (machine.faults() == 0) return status;
  std::cerr << "simulated-gpu: the command fails. Its first fault: "
            << std::ifstream(folder.path() / kFirstFaultFile).rdbuf() << '\n';
  return kFaultStatus;
}

std::vector<std::string> hardware_names() {
  std::vector<std::string> names;
  for (const pricing::Hardware& gpu : pricing::all_hardware()) names.emplace_back(gpu.name);
  return names;
}

void choose_hardware(const std::string& name, bool keeps_memory, Specification& specification) {
  const std::span all = pricing::all_hardware();
  const auto gpu = std::ranges::find(all, name, &pricing::Hardware::name);
  specification.hardware = gpu - all.begin();
  specification.capability = gpu->capability;
  if (!keeps_memory) specification.memory = gpu->memory.bytes;
}

}  // namespace
}  // namespace simulator

int main(int argc, char** argv) {
  simulator::Specification specification;
  std::string hardware;
  std::string report;
  std::vector<std::string> command;
  CLI::App parser("Runs a command on simulated NVIDIA GPUs", "simulated-gpu");
  parser.add_option("--gpus", specification.gpus, "How many GPUs")
      ->required()
      ->check(CLI::Range(1, simulator::kMostGpus));
  parser.add_option("--capability", specification.capability, "The GPUs' compute capability (80)")
      ->check(CLI::IsMember({75, 80, 86, 89, 90, 100, 120}));
  parser
      .add_option("--memory", specification.memory, "The memory of each GPU, as in 24GiB (80GiB)")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description("SIZE"))
      ->check(CLI::PositiveNumber.description(""));
  parser
      .add_option("--gpu", hardware,
                  "Estimate the time on this GPU, with its capability and memory")
      ->check(CLI::IsMember(simulator::hardware_names()))
      ->excludes("--capability");
  parser.add_flag("!--no-values", specification.values, "Skip the arithmetic on large tensors");
  parser.add_option("--report", report, "Write each GPU's counts to this JSON file");
  parser.add_option("command", command, "After --, the command and its arguments")->required();
  try {
    parser.parse(argc, argv);
    if (!hardware.empty())
      simulator::choose_hardware(hardware, parser.count("--memory") > 0, specification);
    return simulator::simulate(specification, command, report);
  } catch (const CLI::ParseError& error) {
    return parser.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::cerr << "simulated-gpu: " << error.what() << '\n';
    return 2;
  }
}
