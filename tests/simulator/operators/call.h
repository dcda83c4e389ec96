// A call of a CUDA operator, as the host sees it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

namespace simulator {

// The tensors in it are the CPU's, and view the bytes of the device's.
struct Call {
  const c10::FunctionSchema& schema;
  std::vector<c10::IValue> arguments;
  std::vector<c10::IValue> results;
  std::optional<uint64_t> random_key;  // from the card's generator, if the operator draws

  // None if the operator has no such argument.
  c10::IValue operator[](std::string_view name) const {
    const std::optional<int> index = schema.argumentIndexWithName(name);
    return index ? arguments[*index] : c10::IValue();
  }

  at::Tensor tensor(std::string_view name) const {
    return (*this)[name].toOptional<at::Tensor>().value_or(at::Tensor());
  }
};

// Fills in the results.
using Computation = void (*)(const Call&);

// For LibTorch's fused attention, which has no CPU kernel. Null for any other operator.
Computation attention_named(const std::string& name);

void grouped_matmul(const Call& call);

// cuDNN's own calls are not simulated. So this stands in for the host code of its attention: it
// checks the arguments, and makes the results and a launch. Null for any other operator.
using HostCode = std::vector<c10::IValue> (*)(const Call&);
HostCode host_code_named(const std::string& name);

}  // namespace simulator
