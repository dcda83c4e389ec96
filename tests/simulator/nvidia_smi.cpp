// nvidia-smi for simulated GPUs: the list, and queries in CSV.
#include <iostream>
#include <map>

#include "tests/simulator/machine.h"

namespace simulator {
namespace {

struct Field {
  std::string value;
  std::string unit;
};

std::map<std::string, Field> fields_of(int gpu) {
  const Machine& machine = Machine::current();
  const auto& [gpus, capability, memory, values, hardware] = machine.specification();
  const auto size = [](int64_t bytes) { return Field{std::to_string(bytes >> 20), "MiB"}; };
  return {
      {"index", {std::to_string(gpu)}},
      {"count", {std::to_string(gpus)}},
      {"name", {machine.gpu_name()}},
      {"uuid", {Machine::uuid(gpu)}},
      {"driver_version", {kDriverVersion}},
      {"compute_cap", {std::to_string(capability / 10) + "." + std::to_string(capability % 10)}},
      {"memory.total", size(memory)},
      {"memory.used", size(machine.used_bytes(gpu))},
      {"memory.free", size(memory - machine.used_bytes(gpu))}};
}

void list_gpus() {
  const Machine& machine = Machine::current();
  for (int gpu = 0; gpu < machine.specification().gpus; ++gpu) {
    std::cout << "GPU " << gpu << ": " << machine.gpu_name() << " (UUID: " << Machine::uuid(gpu)
              << ")\n";
  }
}

void answer(const std::string& query, const std::string& format) {
  constexpr int kHeader = -1;
  const auto asks = [&](const char* option) { return format.find(option) != std::string::npos; };
  for (int gpu = asks("noheader") ? 0 : kHeader; gpu < Machine::current().specification().gpus;
       ++gpu) {
    const std::map<std::string, Field> fields = fields_of(std::max(gpu, 0));
    std::istringstream names(query);
    std::string line;
    for (std::string name; std::getline(names, name, ',');) {
      if (!fields.contains(name)) fault("nvidia-smi's field ", name, " is not simulated");
      const auto& [value, unit] = fields.at(name);
      line += line.empty() ? "" : ", ";
      line += gpu == kHeader ? name : value;
      if (!unit.empty() && gpu == kHeader) line += " [" + unit + "]";
      if (!unit.empty() && gpu != kHeader && !asks("nounits")) line += " " + unit;
    }
    std::cout << line << '\n';
  }
}

}  // namespace
}  // namespace simulator

int main(int argc, char** argv) {
  std::map<std::string, std::string> options = {
      {"--query-gpu", "index,name,memory.used,memory.total"}, {"--format", "csv"}};
  for (const std::string& argument : std::vector<std::string>(argv + 1, argv + argc)) {
    if (argument == "-L" || argument == "--list-gpus") {
      simulator::list_gpus();
      return 0;
    }
    const size_t equals = argument.find('=');
    if (equals == std::string::npos || !options.contains(argument.substr(0, equals)))
      simulator::fault("nvidia-smi ", argument, " is not simulated");
    options[argument.substr(0, equals)] = argument.substr(equals + 1);
  }
  simulator::answer(options["--query-gpu"], options["--format"]);
}
