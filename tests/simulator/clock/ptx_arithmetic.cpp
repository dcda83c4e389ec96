#include "tests/simulator/clock/ptx_arithmetic.h"

#include <algorithm>

#include "tests/simulator/machine.h"

namespace simulator::ptx {
namespace {

// An unsigned and a signed 64-bit value both fit, and so does their product's upper half.
using Wide = __int128;

bool is_one_of(const Instruction& instruction, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, instruction.name) != names.end();
}

bool compare(const Instruction& setp, Wide a, Wide b) {
  const std::string& test = setp.modifiers.at(0);
  if (test == "eq" || test == "ne") return (a == b) == (test == "eq");
  if (test == "lt" || test == "ge") return (a < b) == (test == "lt");
  return (a > b) == (test == "gt");
}

// Picks four of the eight bytes of `a` and `b`.
uint64_t permuted(uint64_t a, uint64_t b, uint64_t selector) {
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= ((b << 32 | a) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

uint64_t integer_result(const Instruction& instruction, std::span<const uint64_t> registers) {
  const auto raw = [&](size_t i) {
    return i < instruction.inputs.size() ? registers[instruction.inputs[i]] : 0;
  };
  const auto typed = [&](size_t i) {
    const uint64_t value = extended(raw(i), instruction.type);
    return instruction.type.is_signed ? Wide{static_cast<int64_t>(value)} : Wide{value};
  };
  const Wide a = typed(0);
  const Wide b = typed(1);
  const std::string& name = instruction.name;
  if (name == "cvt" || name == "cvta" || name == "shfl") return a;
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mul" || name == "mad") {
    const auto product = static_cast<unsigned __int128>(a) * b;
    return (instruction.has("hi") ? product >> instruction.type.bits : product) + raw(2);
  }
  if (name == "div") return b != 0 ? a / b : 0;
  if (name == "rem") return b != 0 ? a % b : 0;
  if (name == "neg") return -a;
  if (name == "abs") return std::max(a, -a);
  if (name == "min") return std::min(a, b);
  if (name == "max") return std::max(a, b);
  if (name == "and") return a & b;
  if (name == "or") return a | b;
  if (name == "xor") return a ^ b;
  if (name == "not") return ~a;
  if (name == "shl") return a << std::min<uint32_t>(raw(1), 64);
  if (name == "shr") return a >> std::min<uint32_t>(raw(1), 64);
  if (name == "bfe") return extended(a >> raw(1), {int(raw(2)), instruction.type.is_signed});
  if (name == "bfi") {
    const Wide field = ((Wide{1} << raw(3)) - 1) << raw(2);
    return (b & ~field) | (a << raw(2) & field);
  }
  if (name == "prmt") return permuted(a, b, raw(2));
  if (name == "setp") return compare(instruction, a, b) ? 1 : 0;
  if (name == "selp") return (raw(2) & 1) != 0 ? a : b;
  fault("the clock cannot follow the PTX instruction ", name, "; add it to ptx_arithmetic.cpp");
}

// A move may also pack several registers into one, or unpack one.
void move(const Instruction& mov, std::span<uint64_t> registers) {
  const int input_bits = mov.type.bits / std::ssize(mov.inputs);
  uint64_t packed = 0;
  for (size_t i = 0; i < mov.inputs.size(); ++i)
    packed |= extended(registers[mov.inputs[i]], {input_bits}) << i * input_bits;
  for (size_t i = 0; i < mov.outputs.size(); ++i)
    registers[mov.outputs[i]] = packed >> i * mov.type.bits / mov.outputs.size();
}

}  // namespace

uint64_t extended(uint64_t value, Type type) {
  const int unused = 64 - type.bits;
  return type.is_signed ? static_cast<int64_t>(value << unused) >> unused
                        : value << unused >> unused;
}

void compute(const Instruction& instruction, std::span<uint64_t> registers) {
  if (instruction.name == "mov") return move(instruction, registers);
  if (is_one_of(instruction, {"wmma", "wgmma"}) ||
      (instruction.name == "mma" && !instruction.has("m16n8k16")))
    fault("the clock prices only mma.m16n8k16 on tensor cores; add this instruction to cost_of");
  const bool is_float = instruction.type.is_float || instruction.result_type.is_float;
  const uint64_t result = is_float ? 0 : integer_result(instruction, registers);
  registers[instruction.outputs.at(0)] = result;
}

// These costs are assumed. Division has no instruction of its own, and 64-bit integers take two
// registers.
Cost cost_of(const Instruction& instruction) {
  constexpr int kCycles = 4;
  const auto sequence = [](int length) { return Cost{length, length * kCycles}; };
  const bool is_float = instruction.type.is_float || instruction.result_type.is_float;
  const bool is_long = instruction.type.bits == 64;
  if (is_one_of(instruction, {"mov", "cvta"}) || (instruction.name == "cvt" && !is_float))
    return sequence(0);
  if (instruction.name == "shfl") return {1, 24};
  if (instruction.name == "mma") return {1, 33};
  if (is_one_of(instruction, {"ex2", "lg2", "rsqrt", "sin", "cos", "tanh"})) return {1, 18};
  if (is_one_of(instruction, {"div", "rem", "rcp", "sqrt"})) {
    if (!is_float) return sequence(is_long ? 70 : 20);
    return instruction.has("approx") ? Cost{1, 18} : sequence(8);
  }
  if (is_float || !is_long) return sequence(1);
  return sequence(is_one_of(instruction, {"mul", "mad"}) ? 3 : 2);
}

}  // namespace simulator::ptx
