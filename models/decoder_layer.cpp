#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "core/text.h"
#include "kernels/activation.h"
#include "kernels/attention.h"
#include "kernels/rotary.h"
#include "models/language_blocks.h"
#include "models/tensor_parallel.h"

namespace zerotrain {
namespace {

// Asks the plan about a sublayer's input modules and its output module together.
bool is_split(SplitPlan& plan, const std::string& prefix, const std::vector<std::string>& inputs,
              const std::string& output) {
  std::vector<SplitPlan::Weight> weights;
  weights.reserve(inputs.size() + 1);
  for (const std::string& module : inputs)
    weights.push_back({{prefix + module + ".weight"}, Split::kColumn});
  weights.push_back({{prefix + output + ".weight"}, Split::kRow});
  return plan.splits(weights);
}

// The `share` of each of several projections, which are separate modules or lie side by side in
// one.
struct Part {
  int64_t width;
  Range share;
};

std::vector<Projection> projections_of(const std::string& prefix,
                                       const std::vector<std::string>& modules,
                                       const std::vector<Part>& parts) {
  int64_t total = 0;
  for (const Part& part : parts) total += part.width;
  std::vector<Projection> projections;
  int64_t offset = 0;
  for (size_t i = 0; i < parts.size(); offset += parts[i++].width) {
    projections.push_back(
        modules.size() == 1 ? Projection{prefix + modules[0], total, parts[i].share.shifted(offset)}
                            : Projection{prefix + modules[i], parts[i].width, parts[i].share});
  }
  return projections;
}

Linear::Spec from_residual(const Architecture& model, std::vector<Projection> projections,
                           bool bias, Replication replication) {
  return {std::move(projections),  model.width, {0, model.width}, bias,
          model.initial_deviation, replication};
}

Linear::Spec to_residual(const Architecture& model, const std::string& module, Part inputs,
                         bool bias, Replication replication) {
  return {{{module, model.width, {0, model.width}}},
          inputs.width,
          inputs.share,
          bias,
          model.initial_output_deviation,
          replication};
}

class Attention {
 public:
  Attention(const Blueprint& blueprint, ParameterList& parameters, const std::string& prefix,
            int64_t depth)
      : head_size_(blueprint.architecture.head_size),
        scale_(blueprint.architecture.attention_scale) {
    const Architecture& model = blueprint.architecture;
    const ModuleNames& names = model.names;
    if (model.attention_scale_by_depth) scale_ /= static_cast<double>(depth + 1);
    split_ = is_split(blueprint.plan, prefix, names.query_key_value, names.attention_output);
    const Replication replication = split_ ? Replication{} : blueprint.plan.replicated();
    const HeadShare share = split_ ? blueprint.plan.share_heads(model.heads, model.kv_heads)
                                   : HeadShare{{0, model.heads}, {0, model.kv_heads}, replication};
    heads_ = share.query.size();
    kv_heads_ = share.key_value.size();

    const Part query{model.heads * head_size_, share.query.scaled(head_size_)};
    const Part key_value{model.kv_heads * head_size_, share.key_value.scaled(head_size_)};
    const std::vector<Projection> all =
        projections_of(prefix, names.query_key_value, {query, key_value, key_value});
    const auto add_input = [&](std::vector<Projection> projections, Replication how) {
      inputs_.emplace_back(
          blueprint, parameters,
          from_residual(model, std::move(projections), model.query_key_value_bias, how));
    };
    if (share.key_value_replication == replication) {
      add_input(all, replication);
    } else {
      add_input({all[0]}, replication);
      add_input({all[1], all[2]}, share.key_value_replication);
    }
    output_ = {blueprint, parameters,
               to_residual(model, prefix + names.attention_output, query,
                           model.attention_output_bias, replication)};
  }

  // `cache`, if given, holds the keys and values of the sequence so far, and gains the new ones.
  at::Tensor operator()(const Tensors& weights, at::Tensor x, const at::Tensor& rotary,
                        Tensors* cache, const BlockContext& context) const {
    if (split_) x = enter_split_region(x, context.tensor_group);
    Tensors projected;
    for (const Linear& input : inputs_) projected.push_back(input(weights, x, context));
    at::Tensor qkv = (projected.size() == 1 ? projected[0] : at::cat(projected, 1))
                         .unflatten(1, {heads_ + 2 * kv_heads_, head_size_});
    if (rotary.defined()) qkv = rotate_in_place(context.kernels, qkv, heads_ + kv_heads_, rotary);
    const at::Tensor mixed = cache != nullptr
                                 ? cached_attention(qkv, heads_, *cache, scale_)
                                 : causal_attention(context.kernels, qkv, heads_,
                                                    context.batch.sequence_lengths, scale_);
    return output_(weights, mixed, context);
  }

 private:
  int64_t head_size_;
  double scale_;
  bool split_;
  int64_t heads_;  // on this rank
  int64_t kv_heads_;
  std::vector<Linear> inputs_;  // one, unless the ranks share key-value heads
  Linear output_;
};

class Mlp {
 public:
  Mlp(const Blueprint& blueprint, ParameterList& parameters, const std::string& prefix)
      : activation_(blueprint.architecture.activation), gated_(blueprint.architecture.gated_mlp) {
    const Architecture& model = blueprint.architecture;
    const ModuleNames& names = model.names;
    split_ = is_split(blueprint.plan, prefix, names.mlp_input, names.mlp_output);
    const Replication replication = split_ ? Replication{} : blueprint.plan.replicated();
    const Part inner{model.mlp_width, split_ ? blueprint.plan.share(model.mlp_width, "MLP width")
                                             : Range{0, model.mlp_width}};
    const std::vector<Part> parts(gated_ ? 2 : 1, inner);
    input_ = {blueprint, parameters,
              from_residual(model, projections_of(prefix, names.mlp_input, parts), model.mlp_bias,
                            replication)};
    output_ = {blueprint, parameters,
               to_residual(model, prefix + names.mlp_output, inner, model.mlp_bias, replication)};
  }

  at::Tensor operator()(const Tensors& weights, at::Tensor x, const BlockContext& context) const {
    if (split_) x = enter_split_region(x, context.tensor_group);
    return output_(weights,
                   activate(context.kernels, input_(weights, x, context), activation_, gated_),
                   context);
  }

 private:
  Activation activation_;
  bool gated_;
  bool split_;
  Linear input_;
  Linear output_;
};

class DecoderLayer final : public Block {
 public:
  DecoderLayer(const Blueprint& blueprint, const std::string& prefix, int64_t depth)
      : attention_norm_(blueprint, parameters_,
                        prefix + blueprint.architecture.names.attention_norm),
        mlp_norm_(blueprint, parameters_, prefix + blueprint.architecture.names.mlp_norm),
        attention_(blueprint, parameters_, prefix, depth),
        mlp_(blueprint, parameters_, prefix) {}

  std::span<const Parameter> parameters() const override { return parameters_.all(); }

  Tensors forward(const Tensors& weights, const Tensors& inputs,
                  const BlockContext& context) const override {
    const at::Tensor& rotary = inputs[1];
    Tensors* cache = context.batch.cache ? &(*context.batch.cache)[this] : nullptr;
    const Normalized first = attention_norm_(weights, inputs[0], {}, context);
    const Normalized second = mlp_norm_(
        weights, first.sum, attention_(weights, first.out, rotary, cache, context), context);
    return {second.sum + mlp_(weights, second.out, context), rotary};
  }

 private:
  ParameterList parameters_;
  Norm attention_norm_;
  Norm mlp_norm_;
  Attention attention_;
  Mlp mlp_;
};

}  // namespace

std::shared_ptr<Block> make_decoder_layer(const Blueprint& blueprint, int64_t index) {
  const std::string prefix = formatted("{}.{}.", blueprint.architecture.names.layers, index);
  return std::make_shared<DecoderLayer>(blueprint, prefix, index);
}

}  // namespace zerotrain
