// A model of blocks that is not a language model: a regression network with a tied, a frozen, an
// unused and a sometimes-used parameter, and a value that skips a block.
#pragma once

#include <ATen/TensorOperators.h>

#include "zerotrain/block.h"

namespace zerotrain::test {

class FunctionBlock final : public Block {
 public:
  using Function =
      std::function<Tensors(const Tensors& weights, const Tensors& inputs, const Batch&)>;

  FunctionBlock(std::vector<Parameter> parameters, Function function)
      : parameters_(std::move(parameters)), function_(std::move(function)) {}

  std::span<const Parameter> parameters() const override { return parameters_; }
  Tensors forward(const Tensors& weights, const Tensors& inputs,
                  const BlockContext& context) const override {
    return call(weights, inputs, context.batch);
  }
  Tensors call(const Tensors& weights, const Tensors& inputs, const Batch& batch) const {
    return function_(weights, inputs, batch);
  }

 private:
  std::vector<Parameter> parameters_;
  Function function_;
};

constexpr int64_t kToyFeatures = 7;

inline Model toy_model() {
  const auto weight = [](const char* name, const Shape& shape) {
    return Parameter::whole(name, shape, {.deviation = 0.3});
  };
  const Parameter tied = weight("tied", {kToyFeatures, 19});
  Parameter frozen = weight("frozen", {19, 19});
  frozen.trainable = false;
  const auto block = [](std::vector<Parameter> parameters, FunctionBlock::Function function) {
    return std::make_shared<FunctionBlock>(std::move(parameters), std::move(function));
  };
  return {
      block({tied}, [](const Tensors& w, const Tensors& x,
                       const Batch&) { return Tensors{x[0].mm(w[0]).tanh()}; }),
      block({weight("up", {19, 53}), weight("down", {53, 19}), weight("unused", {5})},
            [](const Tensors& w, const Tensors& x, const Batch&) {
              return Tensors{x[0].mm(w[0]).sin().mm(w[1]), x[0]};
            }),
      block({}, [](const Tensors&, const Tensors& x,
                   const Batch&) { return Tensors{x[0].sigmoid(), x[1]}; }),
      block({frozen, weight("rare", {19})},
            [](const Tensors& w, const Tensors& x, const Batch& batch) {
              const at::Tensor mixed = x[0].mm(w[0]) + x[1];
              // Only the ranks whose data asks for it use this parameter.
              const at::Tensor wants = batch.inputs[0].slice(1, 0, 1).gt(1.2);
              return Tensors{wants.any().item<bool>() ? mixed + wants * w[1] : mixed};
            }),
      block({weight("scale", {kToyFeatures}), tied},
            [](const Tensors& w, const Tensors& x, const Batch& batch) {
              return Tensors{(x[0].mm(w[1].t()) * w[0] - batch.targets[0]).square().sum()};
            }),
  };
}

}  // namespace zerotrain::test
