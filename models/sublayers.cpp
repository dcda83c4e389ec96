#include "models/sublayers.h"

#include <ATen/ops/cat.h>

#include "core/error.h"
#include "kernels/activation.h"
#include "kernels/attention/attention.h"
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

// The rotary kernel wants the pairs' first features, and then their second. No score changes, since
// queries and keys are reordered alike.
at::Tensor with_pairs_apart(const at::Tensor& heads, int64_t pairs) {
  const Tensors parts = heads.split_with_sizes({2 * pairs, heads.size(2) - 2 * pairs}, 2);
  return at::cat({parts[0].unflatten(2, {pairs, 2}).mT().flatten(2), parts[1]}, 2);
}

}  // namespace

Attention::Attention(const Blueprint& blueprint, ParameterList& parameters,
                     const std::string& prefix, int64_t depth)
    : head_size_(blueprint.architecture.head_size),
      scores_(blueprint.architecture.attention),
      by_head_(blueprint.architecture.query_key_value_by_head) {
  const Architecture& model = blueprint.architecture;
  const ModuleNames& names = model.names;
  if (model.attention_scale_by_depth) scores_.scale /= static_cast<float>(depth + 1);
  if (!model.slides(depth)) scores_.window = AttentionScores().window;
  neighbouring_pairs_ = model.rotates_neighbours ? std::ssize(model.rotary[0].frequencies) : 0;
  split_ = is_split(blueprint.plan, prefix, names.query_key_value, names.attention_output);
  const Replication replication = split_ ? Replication{} : blueprint.plan.replicated();
  const HeadShare share = split_ ? blueprint.plan.share_heads(model.heads, model.kv_heads)
                                 : HeadShare{{0, model.heads}, {0, model.kv_heads}, replication};
  heads_ = share.query.size();
  kv_heads_ = share.key_value.size();

  const Part query{model.heads * head_size_, share.query.scaled(head_size_), replication};
  const Part key_value{model.kv_heads * head_size_, share.key_value.scaled(head_size_),
                       share.key_value_replication};
  const std::vector<Part> parts =
      by_head_ ? std::vector{Part{3 * query.width, query.share.scaled(3), replication}}
               : std::vector{query, key_value, key_value};
  input_ = {blueprint, parameters,
            from_residual(model, projections_of(prefix, names.query_key_value, parts),
                          model.query_key_value_bias, split_)};
  if (!names.query_norm.empty()) {
    ZEROTRAIN_ASSERT(neighbouring_pairs_ == 0);  // the weights are not reordered
    Replication of_all_heads = blueprint.plan.replicated();
    of_all_heads.partial_gradient = split_;
    for (const std::string& name : {names.query_norm, names.key_norm})
      head_norms_.emplace_back(blueprint, parameters, prefix + name, head_size_, of_all_heads);
  }
  output_ = {blueprint, parameters,
             to_residual(model, prefix + names.attention_output, query, model.attention_output_bias,
                         split_)};
  weights_dropout_ = {model.dropout.attention, prefix + "attention weights", share.query.begin};
  output_dropout_ = {model.dropout.residual, prefix + "attention"};
}

// [tokens, query heads, then key heads, then value heads, head_size], ready to be rotated.
at::Tensor Attention::heads_of(const at::Tensor& projected) const {
  if (by_head_)
    return projected.unflatten(1, {heads_, 3, head_size_}).transpose(1, 2).flatten(1, 2);
  at::Tensor all = projected.unflatten(1, {heads_ + 2 * kv_heads_, head_size_});
  if (neighbouring_pairs_ == 0) return all;
  Tensors parts = all.split_with_sizes({heads_ + kv_heads_, kv_heads_}, 1);
  parts[0] = with_pairs_apart(parts[0], neighbouring_pairs_);
  return at::cat(parts, 1);
}

at::Tensor Attention::operator()(const Tensors& weights, Features x, const at::Tensor& rotary,
                                 Tensors* cache, const BlockContext& context) const {
  if (split_) x.values = enter_split_region(x.values, context.tensor_group);
  HeadNorms norms;
  for (const Norm& norm : head_norms_) {
    norms.weights.push_back(norm.weight_in(weights));
    norms.settings = norm.settings();
  }
  const Heads heads =
      prepare_heads(context.kernels, heads_of(input_(weights, x, context)), heads_, norms, rotary);
  const at::Tensor mixed =
      cache != nullptr
          ? cached_attention(context.kernels, heads, *cache, scores_)
          : causal_attention(context.kernels, heads,
                             {context.batch.sequence_lengths, context.sequence_starts.get()},
                             scores_, weights_dropout_.in(context));
  return output_dropout_(output_(weights, {mixed}, context), context);
}

// The gradients of the mixing's result and input.
int64_t Attention::backward_bytes(const PlannedBatch& batch) const {
  const int64_t gradients = mixing_features() * batch.tokens * batch.element_bytes;
  if (!batch.gpu) return gradients;
  return gradients + attention_workspace({batch.tokens, heads_, kv_heads_, head_size_},
                                         batch.element_bytes, scores_);
}

int64_t Attention::kept_features(int64_t width, const PlannedBatch& batch) const {
  const int64_t log_sums = heads_ * 4 / batch.element_bytes;
  const int64_t before_norms = head_norms_.empty() ? 0 : (heads_ + 2 * kv_heads_) * head_size_;
  return kept_by(input_, width, batch) + before_norms + mixing_features() + log_sums +
         output_.adapter_features();
}

Mlp::Mlp(const Blueprint& blueprint, ParameterList& parameters, const std::string& prefix)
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
  input_ = {
      blueprint, parameters,
      from_residual(model, projections_of(prefix, names.mlp_input, parts), model.mlp_bias, split_)};
  output_ = {blueprint, parameters,
             to_residual(model, prefix + names.mlp_output, inner, model.mlp_bias, split_)};
  output_dropout_ = {model.dropout.residual, prefix + "mlp"};
}

at::Tensor Mlp::operator()(const Tensors& weights, Features x, const BlockContext& context,
                           const Onto& onto) const {
  if (split_) x.values = enter_split_region(x.values, context.tensor_group);
  const auto activated = [this, inner = input_(weights, x, context), &context] {
    return activate(context.kernels, inner, activation_, gated_);
  };
  Features hidden{activated()};
  if (context.recompute_elementwise) hidden.rebuild = activated;
  return output_dropout_(output_(weights, hidden, context, onto), context);
}

int64_t Mlp::kept_features(int64_t width, const PlannedBatch& batch) const {
  return kept_by(input_, width, batch) + inner_features() + kept_by(output_, width_, batch);
}

// The gradients of the activation's result and input. The result has been let go by then.
int64_t Mlp::backward_features(const PlannedBatch& batch) const {
  return inner_features() + (output_.keeps_input() && !batch.recompute_elementwise ? 0 : width_) +
         (output_.drops() ? width_ : 0);
}

}  // namespace zerotrain
