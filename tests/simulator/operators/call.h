// A call of a CUDA operator, as the host sees it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include "tests/simulator/gpu/work.h"

namespace simulator {

// A call's tensors are CPU tensors that view the bytes of the device's tensors.
struct Call {
  const c10::FunctionSchema& schema;
  std::vector<c10::IValue> arguments;
  std::vector<c10::IValue> results;
  std::optional<uint64_t> random_key;  // from the GPU's generator, if the operator draws

  // Returns None if the operator has no such argument.
  c10::IValue operator[](std::string_view name) const {
    const std::optional<int> index = schema.argumentIndexWithName(name);
    return index ? arguments[*index] : c10::IValue();
  }

  at::Tensor tensor(std::string_view name) const {
    return (*this)[name].toOptional<at::Tensor>().value_or(at::Tensor());
  }
};

// A computation fills in a call's results.
using Computation = void (*)(const Call&);

// Returns the computation of a fused attention operator, which has no CPU kernel, or null for any
// other operator.
Computation attention_named(const std::string& name);

void grouped_matmul(const Call& call);

// cuDNN's own calls are not simulated. So this stands in for the host code of its attention: it
// checks the arguments, and makes the results and a launch. Returns null for any other operator.
using HostCode = std::vector<c10::IValue> (*)(const Call&);
HostCode host_code_named(const std::string& name);

struct Traffic {
  int64_t bytes = 0;  // read and written
  int64_t written_elements = 0;
};

// The price of all that an operator launched. This call's tensors are the device's own.
pricing::Price price_of_operator(const Call& call, const DryRun& run, const Traffic& traffic,
                                 const pricing::Hardware& gpu);

}  // namespace simulator
