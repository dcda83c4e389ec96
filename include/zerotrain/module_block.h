// Ordinary torch::nn modules as blocks. Include LibTorch's header for the modules that you use.
#pragma once

#include <functional>

#include "zerotrain/block.h"

namespace torch::nn {
class Module;
}

namespace zerotrain {

using ModuleFactory = std::function<std::shared_ptr<torch::nn::Module>()>;
using ModuleForward =
    std::function<Tensors(torch::nn::Module& module, const Tensors& inputs, const Batch& batch)>;

// `make` must build a new module on the CPU each time. This function and each engine call it for
// the shapes, and an engine calls it under its seed for the initial values. No module keeps its
// values, so only one block at a time is ever unsharded. The parameters are named "<name>.<their
// name in the module>".
//
// Buffers must stay constant, since no checkpoint has them: BatchNorm is refused with InputError.
std::shared_ptr<Block> module_block(std::string name, ModuleFactory make, ModuleForward forward);

// Makes a block of a module holder, such as torch::nn::Linear. forward(module, inputs, batch)
// returns the block's outputs.
template <class Make, class Forward>
std::shared_ptr<Block> wrap(std::string name, Make make, Forward forward) {
  using Contained = std::invoke_result_t<Make>::ContainedType;
  return module_block(
      std::move(name), [make] { return make().ptr(); },
      [forward](torch::nn::Module& module, const Tensors& inputs, const Batch& batch) -> Tensors {
        return forward(dynamic_cast<Contained&>(module), inputs, batch);
      });
}

// Makes a block of a module holder whose `forward` takes one tensor and returns one.
template <class Make>
std::shared_ptr<Block> wrap(std::string name, Make make) {
  return wrap(std::move(name), std::move(make),
              [](auto& module, const Tensors& inputs, const Batch& /*batch*/) {
                return Tensors{module.forward(inputs.at(0))};
              });
}

}  // namespace zerotrain
