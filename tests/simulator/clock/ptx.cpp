#include "tests/simulator/clock/ptx.h"

#include <algorithm>
#include <cstdlib>
#include <optional>

namespace simulator::ptx {
namespace {

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  for (size_t begin = text.find_first_not_of(separators); begin < text.size();) {
    const size_t end = text.find_first_of(separators, begin);
    parts.emplace_back(text.substr(begin, end - begin));
    begin = text.find_first_not_of(separators, end);
  }
  return parts;
}

std::optional<Type> type_named(const std::string& word) {
  if (word == "pred") return Type{.bits = 1};
  const size_t digits = word.find_first_of("123468");
  const std::string kind = word.substr(0, digits);
  const bool is_float = kind == "f" || kind == "bf";
  if (digits == std::string::npos || !(is_float || kind == "b" || kind == "u" || kind == "s"))
    return std::nullopt;
  return Type{std::stoi(word.substr(digits)), kind == "s", is_float};
}

int register_named(Kernel& kernel, const std::string& name) {
  const auto [entry, is_new] = kernel.registers.emplace(name, kernel.registers.size());
  if (is_new) kernel.initial_values.push_back(std::strtoull(name.c_str(), nullptr, 0));
  return entry->second;
}

void read_opcode(const std::string& opcode, Instruction& instruction) {
  const std::vector<std::string> words = split(opcode, ".");
  instruction.name = words[0];
  bool has_type = false;
  for (size_t i = 1; i < words.size(); ++i) {
    if (const std::optional<Type> type = type_named(words[i])) {
      if (!has_type) instruction.result_type = *type;
      instruction.type = *type;
      has_type = true;
    } else {
      instruction.modifiers.push_back(words[i]);
    }
  }
}

// The first operand is the output, unless it is an address or a branch's target.
void read_operands(const std::string& text, Instruction& instruction, Kernel& kernel) {
  bool is_first = instruction.name != "bra";
  for (size_t begin = text.find_first_not_of(" \t,"); begin < text.size(); is_first = false) {
    const size_t end = text.find(text[begin] == '{' ? '}' : ',', begin);
    std::vector<int>& list = text[begin] == '[' ? instruction.address
                             : is_first         ? instruction.outputs
                                                : instruction.inputs;
    for (const std::string& name : split(text.substr(begin, end - begin), " \t,{}[]+|"))
      list.push_back(register_named(kernel, name));
    begin = text.find_first_not_of(" \t,}", end);
  }
}

void read_statement(const std::string& statement, Kernel& kernel) {
  const std::vector<std::string> words = split(statement, " \t{}()");
  if (words.empty() || words[0].starts_with('.')) return;
  if (words[0].ends_with(':')) {
    const int label = register_named(kernel, words[0].substr(0, words[0].size() - 1));
    kernel.initial_values[label] = kernel.code.size();
    return;
  }
  Instruction instruction;
  const bool is_guarded = words[0].starts_with('@');
  if (is_guarded) {
    instruction.guard_is_negated = words[0].starts_with("@!");
    instruction.guard = register_named(kernel, words[0].substr(words[0].find_first_not_of("@!")));
  }
  const std::string& opcode = words.at(is_guarded ? 1 : 0);
  read_opcode(opcode, instruction);
  read_operands(statement.substr(statement.find(opcode) + opcode.size()), instruction, kernel);
  kernel.code.push_back(std::move(instruction));
}

}  // namespace

bool Instruction::has(std::string_view modifier) const {
  return std::ranges::find(modifiers, modifier) != modifiers.end();
}

std::map<std::string, Kernel> read_kernels(std::istream& text) {
  std::map<std::string, Kernel> kernels;
  Kernel* kernel = nullptr;
  for (std::string line; std::getline(text, line);) {
    line = line.substr(0, line.find("//"));
    if (line.find(".entry") != std::string::npos) {
      kernel = &kernels[split(line, " \t(").back()];
    } else if (line.find(".func") != std::string::npos) {
      kernel = nullptr;
    } else if (kernel != nullptr) {
      for (const std::string& statement : split(line, ";")) read_statement(statement, *kernel);
    }
  }
  return kernels;
}

}  // namespace simulator::ptx
