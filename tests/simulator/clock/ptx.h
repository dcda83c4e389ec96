// Reads the PTX that nvcc made of our kernels, as far as following one thread needs.
#pragma once

#include <cstdint>
#include <istream>
#include <map>
#include <string>
#include <vector>

namespace simulator::ptx {

struct Type {
  int bits = 64;
  bool is_signed = false;
  bool is_float = false;
};

// Every operand, a constant too, is an index into the kernel's registers.
struct Instruction {
  std::string name;                    // "ld" of ld.global.v4.u32
  std::vector<std::string> modifiers;  // "global" and "v4"
  Type result_type;                    // differs from `type` only in a conversion
  Type type;
  int guard = -1;  // the predicate that it runs under, if any
  bool guard_is_negated = false;
  std::vector<int> outputs;
  std::vector<int> inputs;
  std::vector<int> address;  // the terms in brackets

  bool has(std::string_view modifier) const;
};

struct Kernel {
  std::vector<Instruction> code;
  std::map<std::string, int> registers;  // by name
  // A constant holds its value, and a label its place in the code. All else starts as 0, so the
  // parameter's symbol gives offsets into the parameter.
  std::vector<uint64_t> initial_values;
};

// Returns the kernels by their mangled names.
std::map<std::string, Kernel> read_kernels(std::istream& text);

}  // namespace simulator::ptx
