// nvidia-smi for simulated cards: the list, and queries in CSV.
#include <iostream>
#include <map>

#include "tests/simulator/machine.h"

namespace simulator {
namespace {

struct Field {
  std::string value;
  std::string unit;
};

std::map<std::string, Field> fields_of(int card) {
  const Machine& machine = Machine::current();
  const auto& [cards, capability, memory, values] = machine.specification();
  const auto size = [](int64_t bytes) { return Field{std::to_string(bytes >> 20), "MiB"}; };
  return {
      {"index", {std::to_string(card)}},
      {"count", {std::to_string(cards)}},
      {"name", {machine.card_name()}},
      {"uuid", {Machine::uuid(card)}},
      {"driver_version", {kDriverVersion}},
      {"compute_cap", {std::to_string(capability / 10) + "." + std::to_string(capability % 10)}},
      {"memory.total", size(memory)},
      {"memory.used", size(machine.used_bytes(card))},
      {"memory.free", size(memory - machine.used_bytes(card))}};
}

void list_cards() {
  const Machine& machine = Machine::current();
  for (int card = 0; card < machine.specification().cards; ++card) {
    std::cout << "GPU " << card << ": " << machine.card_name() << " (UUID: " << Machine::uuid(card)
              << ")\n";
  }
}

void answer(const std::string& query, const std::string& format) {
  constexpr int kHeader = -1;
  const auto asks = [&](const char* option) { return format.find(option) != std::string::npos; };
  for (int card = asks("noheader") ? 0 : kHeader; card < Machine::current().specification().cards;
       ++card) {
    const std::map<std::string, Field> fields = fields_of(std::max(card, 0));
    std::istringstream names(query);
    std::string line;
    for (std::string name; std::getline(names, name, ',');) {
      if (!fields.contains(name)) fault("nvidia-smi's field ", name, " is not simulated");
      const auto& [value, unit] = fields.at(name);
      line += line.empty() ? "" : ", ";
      line += card == kHeader ? name : value;
      if (!unit.empty() && card == kHeader) line += " [" + unit + "]";
      if (!unit.empty() && card != kHeader && !asks("nounits")) line += " " + unit;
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
      simulator::list_cards();
      return 0;
    }
    const size_t equals = argument.find('=');
    if (equals == std::string::npos || !options.contains(argument.substr(0, equals)))
      simulator::fault("nvidia-smi ", argument, " is not simulated");
    options[argument.substr(0, equals)] = argument.substr(equals + 1);
  }
  simulator::answer(options["--query-gpu"], options["--format"]);
}
