#include "zerotrain/module_block.h"

#include <torch/nn/module.h>

#include "core/error.h"
#include "core/random.h"
#include "device/aten.h"

namespace zerotrain {
namespace {

using ModulePtr = std::shared_ptr<torch::nn::Module>;

// A parameter that the module holds under two names is listed once.
std::vector<std::pair<std::string, at::Tensor>> distinct_parameters(const torch::nn::Module& module,
                                                                    const std::string& prefix) {
  std::vector<std::pair<std::string, at::Tensor>> distinct;
  for (const auto& item : module.named_parameters()) {
    const auto is_same = [&](const auto& earlier) { return earlier.second.is_same(item.value()); };
    if (item.value().defined() && std::ranges::none_of(distinct, is_same))
      distinct.emplace_back(formatted("{}.{}", prefix, item.key()), item.value());
  }
  return distinct;
}

class ModuleBlock final : public Block {
 public:
  ModuleBlock(std::string name, ModuleFactory make, ModuleForward forward)
      : name_(std::move(name)),
        make_(std::move(make)),
        forward_(std::move(forward)),
        module_(build(0)) {
    for (const auto& [full_name, tensor] : distinct_parameters(*module_, name_)) {
      Parameter& parameter =
          declared_.emplace_back(Parameter::whole(full_name, tensor.sizes().vec()));
      parameter.trainable = tensor.requires_grad();
      parameter.bias_or_norm = tensor.dim() < 2;
      tensor.set_data(tensor.new_empty({0}));
      own_.push_back(tensor);
    }
  }

  std::span<const Parameter> parameters() const override { return declared_; }

  std::map<std::string, at::Tensor> initial_values(uint64_t seed) const override {
    const ModulePtr fresh = build(seed);
    if (fresh == module_)
      throw InputError("the factory of the block {} must build a new module each time", name_);
    const auto values = distinct_parameters(*fresh, name_);
    return {values.begin(), values.end()};
  }

  std::shared_ptr<const Block> copy_for_engine() const override {
    return module_block(name_, make_, forward_);
  }

  // The module's own tensors become views of the weights, and autograd adds to the weights'
  // gradients.
  Tensors forward(const Tensors& weights, const Tensors& inputs,
                  const BlockContext& context) const override {
    for (size_t i = 0; i < weights.size(); ++i) {
      own_[i].set_data(weights[i]);
      own_[i].requires_grad_(weights[i].requires_grad()).mutable_grad() = weights[i].grad();
    }
    const Tensors buffers = module_->buffers();
    const Tensors& examples = weights.empty() ? inputs : weights;
    for (const at::Tensor& buffer : buffers) {
      if (examples.empty() || !buffer.defined()) continue;
      const bool casts = buffer.is_floating_point() && examples[0].is_floating_point();
      buffer.set_data(
          buffer.to(examples[0].device(), (casts ? examples[0] : buffer).scalar_type()));
    }
    module_->train(context.training);
    const int64_t changes = changes_to(buffers);
    Tensors outputs = forward_(*module_, inputs, context.batch);
    if (changes_to(buffers) != changes) {
      throw InputError(
          "the block {} changes one of its buffers, which would differ between ranks and be in no "
          "checkpoint. Use LayerNorm or GroupNorm in place of BatchNorm",
          name_);
    }
    return outputs;
  }

 private:
  static int64_t changes_to(const Tensors& buffers) {
    int64_t changes = 0;
    for (const at::Tensor& buffer : buffers) changes += buffer.defined() ? buffer._version() : 0;
    return changes;
  }

  ModulePtr build(uint64_t seed) const {
    const BorrowedGenerator generator(at::kCPU, KeyedRandom(seed).with(name_).bits(0));
    return make_();
  }

  std::string name_;
  ModuleFactory make_;
  ModuleForward forward_;
  ModulePtr module_;
  std::vector<Parameter> declared_;
  Tensors own_;
};

}  // namespace

std::shared_ptr<Block> module_block(std::string name, ModuleFactory make, ModuleForward forward) {
  return std::make_shared<ModuleBlock>(std::move(name), std::move(make), std::move(forward));
}

}  // namespace zerotrain
