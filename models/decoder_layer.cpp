#include <ATen/TensorOperators.h>

#include "core/text.h"
#include "kernels/activation.h"
#include "kernels/attention.h"
#include "kernels/rotary.h"
#include "models/language_blocks.h"
#include "models/linear.h"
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
  Replication replication;
};

std::vector<Projection> projections_of(const std::string& prefix,
                                       const std::vector<std::string>& modules,
                                       const std::vector<Part>& parts) {
  int64_t total = 0;
  for (const Part& part : parts) total += part.width;
  std::vector<Projection> projections;
  int64_t offset = 0;
  for (size_t i = 0; i < parts.size(); offset += parts[i++].width) {
    const auto& [width, share, replication] = parts[i];
    projections.push_back(
        modules.size() == 1
            ? Projection{prefix + modules[0], total, share.shifted(offset), replication}
            : Projection{prefix + modules[i], width, share, replication});
  }
  return projections;
}

Linear::Spec from_residual(const Architecture& model, std::vector<Projection> projections,
                           bool bias, bool split) {
  return {std::move(projections),  model.width, {0, model.width}, bias,
          model.initial_deviation, split};
}

Linear::Spec to_residual(const Architecture& model, const std::string& module, const Part& inputs,
                         bool bias, bool split) {
  return {{{module, model.width, {0, model.width}, inputs.replication}},
          inputs.width,
          inputs.share,
          bias,
          model.initial_output_deviation,
          split};
}

// The features a token that a projection keeps for backward, given an input that is cheap to
// rebuild.
int64_t kept_by(const Linear& linear, int64_t input_width, const PlannedBatch& batch) {
  return linear.adapter_features() +
         (linear.keeps_input() && !batch.recompute_elementwise ? input_width : 0);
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

    const Part query{model.heads * head_size_, share.query.scaled(head_size_), replication};
    const Part key_value{model.kv_heads * head_size_, share.key_value.scaled(head_size_),
                         share.key_value_replication};
    input_ = {
        blueprint, parameters,
        from_residual(model,
                      projections_of(prefix, names.query_key_value, {query, key_value, key_value}),
                      model.query_key_value_bias, split_)};
    output_ = {blueprint, parameters,
               to_residual(model, prefix + names.attention_output, query,
                           model.attention_output_bias, split_)};
  }

  // `cache`, if given, holds the keys and values of the sequence so far, and gains the new ones.
  at::Tensor operator()(const Tensors& weights, Features x, const at::Tensor& rotary,
                        Tensors* cache, const BlockContext& context) const {
    if (split_) x.values = enter_split_region(x.values, context.tensor_group);
    at::Tensor qkv = input_(weights, x, context).unflatten(1, {heads_ + 2 * kv_heads_, head_size_});
    if (rotary.defined()) qkv = rotate_in_place(context.kernels, qkv, heads_ + kv_heads_, rotary);
    const at::Tensor mixed = cache != nullptr
                                 ? cached_attention(qkv, heads_, *cache, scale_)
                                 : causal_attention(context.kernels, qkv, heads_,
                                                    context.batch.sequence_lengths, scale_);
    return output_(weights, {mixed}, context);
  }

  // Some of a GPU's kernels need the keys and values repeated for every head.
  int64_t mixing_features(const PlannedBatch& batch) const {
    return (2 * heads_ + 2 * kv_heads_ + (batch.gpu && kv_heads_ < heads_ ? 2 * heads_ : 0)) *
           head_size_;
  }

  int64_t kept_features(int64_t width, const PlannedBatch& batch) const {
    const int64_t log_sums = heads_ * 4 / size_of(batch.dtype);
    return kept_by(input_, width, batch) + mixing_features(batch) + log_sums +
           output_.adapter_features();
  }

 private:
  int64_t head_size_;
  double scale_;
  bool split_;
  int64_t heads_;  // on this rank
  int64_t kv_heads_;
  Linear input_;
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
    const Part inner{
        model.mlp_width,
        split_ ? blueprint.plan.share(model.mlp_width, "MLP width") : Range{0, model.mlp_width},
        replication};
    width_ = inner.share.size();
    const std::vector<Part> parts(gated_ ? 2 : 1, inner);
    input_ = {blueprint, parameters,
              from_residual(model, projections_of(prefix, names.mlp_input, parts), model.mlp_bias,
                            split_)};
    output_ = {blueprint, parameters,
               to_residual(model, prefix + names.mlp_output, inner, model.mlp_bias, split_)};
  }

  at::Tensor operator()(const Tensors& weights, Features x, const BlockContext& context) const {
    if (split_) x.values = enter_split_region(x.values, context.tensor_group);
    const auto activated = [this, inner = input_(weights, x, context), &context] {
      return activate(context.kernels, inner, activation_, gated_);
    };
    Features hidden{activated()};
    if (context.recompute_elementwise) hidden.rebuild = activated;
    return output_(weights, hidden, context);
  }

  int64_t inner_features() const { return (gated_ ? 2 : 1) * width_; }

  int64_t kept_features(int64_t width, const PlannedBatch& batch) const {
    return kept_by(input_, width, batch) + inner_features() + kept_by(output_, width_, batch);
  }

  // The gradients of the activation's result and input. The result has been let go by then.
  int64_t backward_features(const PlannedBatch& batch) const {
    return inner_features() + (output_.keeps_input() && !batch.recompute_elementwise ? 0 : width_);
  }

 private:
  Activation activation_;
  bool gated_;
  bool split_;
  int64_t width_;  // on this rank
  Linear input_;
  Linear output_;
};

class DecoderLayer final : public Block {
 public:
  DecoderLayer(const Blueprint& blueprint, const std::string& prefix, int64_t depth)
      : width_(blueprint.architecture.width),
        attention_norm_(blueprint, parameters_,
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
    const Normalized second =
        mlp_norm_(weights, first.sum,
                  attention_(weights, attention_norm_.features_of(first, weights, context), rotary,
                             cache, context),
                  context);
    return {second.sum + mlp_(weights, mlp_norm_.features_of(second, weights, context), context),
            rotary};
  }

  ActivationBytes activation_bytes(const PlannedBatch& batch) const override {
    const int64_t per_feature = batch.tokens * size_of(batch.dtype);
    const int64_t kept =
        attention_.kept_features(width_, batch) + width_ + mlp_.kept_features(width_, batch);
    const int64_t scratch =
        3 * width_ + std::max(mlp_.backward_features(batch), attention_.mixing_features(batch));
    return {width_ * per_feature, kept * per_feature, scratch * per_feature};
  }

 private:
  int64_t width_;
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
