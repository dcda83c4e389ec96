#include "kernels/attention/attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "core/error.h"
#include "models/mixers/mixer.h"
#include "models/tensor_parallel.h"
#include "models/token_batch.h"

namespace zerotrain {
namespace {

using Inputs = AttentionSpec::Inputs;

// The rotary kernel wants the pairs' first features, and then their second. No score changes, since
// queries and keys are reordered alike.
at::Tensor with_pairs_apart(const at::Tensor& heads, int64_t pairs) {
  const Tensors parts = heads.split_with_sizes({2 * pairs, heads.size(2) - 2 * pairs}, 2);
  return at::cat({parts[0].unflatten(2, {pairs, 2}).mT().flatten(2), parts[1]}, 2);
}

std::vector<Part> input_parts(Inputs inputs, const Part& query, const Part& key_value) {
  const auto widened = [&](int64_t times) {
    return Part{times * query.width, query.share.scaled(times), query.replication};
  };
  if (inputs == Inputs::kByHead) return {widened(3)};
  if (inputs == Inputs::kQueries) return {query};
  if (inputs == Inputs::kKeysAsValues) return {query, key_value};
  return {inputs == Inputs::kGatedQueries ? widened(2) : query, key_value, key_value};
}

class Attention final : public Mixer {
 public:
  Attention(const AttentionSpec& spec, const Blueprint& blueprint, ParameterList& parameters,
            const std::string& prefix)
      : spec_(spec),
        width_(blueprint.architecture.width),
        split_(is_split(blueprint.plan, prefix, spec.input_modules, spec.output_module)) {
    const Architecture& model = blueprint.architecture;
    if (spec.rotates_neighbours) neighbouring_pairs_ = std::ssize(model.rotary[0].frequencies);
    const Replication replication = split_ ? Replication{} : blueprint.plan.replicated();
    const HeadShare share = split_ ? blueprint.plan.share_heads(spec.heads, spec.kv_heads)
                                   : HeadShare{{0, spec.heads}, {0, spec.kv_heads}, replication};
    heads_ = share.query.size();
    kv_heads_ = share.key_value.size();

    const Part query{spec.heads * spec.head_size, share.query.scaled(spec.head_size), replication};
    const Part key_value{spec.kv_heads * spec.head_size, share.key_value.scaled(spec.head_size),
                         share.key_value_replication};
    const std::vector<Part> parts = input_parts(spec.inputs, query, key_value);
    input_ = {blueprint, parameters,
              from_residual(model, projections_of(prefix, spec.input_modules, parts),
                            spec.input_bias, split_)};
    if (!spec.query_norm.empty()) add_head_norms(blueprint, parameters, prefix);
    if (!spec.sinks.empty()) {
      sinks_ =
          parameters.add(rows_of_tensor(blueprint, prefix + spec.sinks, {spec.heads}, {share.query},
                                        replication, {.deviation = model.initial_deviation}));
    }
    output_ = {blueprint, parameters,
               to_residual(model, prefix + spec.output_module, query, spec.output_bias, split_)};
    weights_dropout_ = {model.dropout.attention, prefix + "attention weights", share.query.begin};
    output_dropout_ = {model.dropout.residual, prefix + "attention"};
  }

  at::Tensor operator()(const Tensors& weights, Features x, Residual& residual, Tensors* cache,
                        const BlockContext& context) const override {
    if (split_) x.values = enter_split_region(x.values, context.tensor_group);
    HeadNorms norms;
    for (const Norm& norm : head_norms_) {
      norms.weights.push_back(norm.weight_in(weights));
      norms.settings = norm.settings();
    }
    auto [qkv, gates] = heads_of(input_(weights, x, context), residual, context);
    if (spec_.lends)
      residual.lent.at(spec_.rotary.value()) =
          qkv.slice(1, heads_).clone(at::MemoryFormat::Contiguous);
    Heads heads = prepare_heads(context.kernels, std::exchange(qkv, {}), heads_, norms,
                                spec_.rotary ? residual.rotary.at(*spec_.rotary) : at::Tensor());
    heads.sinks = sinks_.in(weights);
    at::Tensor mixed =
        cache != nullptr
            ? cached_attention(context.kernels, heads, *cache, spec_.scores)
            : causal_attention(context.kernels, heads,
                               {context.batch.sequence_lengths, context.sequence_starts.get()},
                               spec_.scores, weights_dropout_.in(context));
    if (gates.defined()) mixed = mixed * gates;
    return output_dropout_(output_(weights, {mixed}, context), context);
  }

  // Backward takes the gradients of the mixing's result and input.
  SublayerBytes bytes(const PlannedBatch& batch) const override {
    const int64_t size = spec_.head_size;
    const int64_t mixing = (2 * heads_ + 2 * kv_heads_) * size;
    const int64_t log_sums = heads_ * 4 / batch.element_bytes;
    const int64_t before_norms = (head_norms_.empty() ? 0 : heads_ + 2 * kv_heads_) +
                                 (spec_.normalizes_values ? kv_heads_ : 0);
    const int64_t gated = spec_.inputs != Inputs::kGatedQueries ? 0 : output_.keeps_input() ? 2 : 1;
    const int64_t kept = kept_by(input_, width_, batch) + (before_norms + gated * heads_) * size +
                         mixing + log_sums + output_.adapter_features();
    const int64_t workspace =
        batch.gpu
            ? attention_workspace({batch.tokens, heads_, kv_heads_, size, !spec_.sinks.empty()},
                                  batch.element_bytes, spec_.scores)
            : 0;
    return {batch.bytes_of(kept), batch.bytes_of(mixing) + workspace};
  }

 private:
  struct Projected {
    at::Tensor qkv;    // [tokens, query heads, then key heads, then value heads, head_size]
    at::Tensor gates;  // of the result; may be undefined
  };

  // Lent keys travel as they were projected, so a borrower shares the lender's norm of them.
  void add_head_norms(const Blueprint& blueprint, ParameterList& parameters,
                      const std::string& prefix) {
    ZEROTRAIN_ASSERT(neighbouring_pairs_ == 0);  // the weights are not reordered
    const std::string of_keys = spec_.inputs == Inputs::kQueries
                                    ? blueprint.architecture.names.of_layer(spec_.lender)
                                    : prefix;
    const std::string queries = spec_.input_modules[0] + ".weight";
    blueprint.plan.splits(
        {{{of_keys + queries}, Split::kColumn}, {{prefix + queries}, Split::kColumn}});
    Replication of_all_heads = blueprint.plan.replicated();
    of_all_heads.partial_gradient = split_;
    for (const std::string& module : {prefix + spec_.query_norm, of_keys + spec_.key_norm})
      head_norms_.emplace_back(blueprint, parameters,
                               Norm::Spec{module, spec_.head_size, of_all_heads});
  }

  // Ready to be normalised and rotated.
  Projected heads_of(const at::Tensor& projected, const Residual& residual,
                     const BlockContext& context) const {
    const at::Tensor all =
        projected.unflatten(1, {projected.size(1) / spec_.head_size, spec_.head_size});
    if (spec_.inputs == Inputs::kByHead)
      return {all.unflatten(1, {heads_, 3}).transpose(1, 2).flatten(1, 2)};
    if (spec_.inputs == Inputs::kQueries)
      return {at::cat({all, residual.lent.at(spec_.rotary.value())}, 1)};
    const bool grows = grows_queries(context);
    if (spec_.inputs == Inputs::kQueriesKeysValues && !grows && !spec_.normalizes_values &&
        neighbouring_pairs_ == 0)
      return {all};

    const int64_t values = spec_.inputs == Inputs::kKeysAsValues ? 0 : kv_heads_;
    Tensors parts = all.split_with_sizes({all.size(1) - kv_heads_ - values, kv_heads_, values}, 1);
    at::Tensor gates;
    if (spec_.inputs == Inputs::kGatedQueries) {
      const Tensors halves = parts[0].unflatten(1, {heads_, 2}).unbind(2);
      parts[0] = halves[0];
      gates = halves[1].sigmoid().flatten(1);
    }
    if (grows)
      parts[0] = parts[0] * growth_at(context.batch.inputs[kPositions]).to(all.scalar_type());
    if (values == 0) parts[2] = parts[1];
    if (spec_.normalizes_values) parts[2] = of_unit_size(parts[2], context);
    for (size_t i = 0; neighbouring_pairs_ > 0 && i < 2; ++i)
      parts[i] = with_pairs_apart(parts[i], neighbouring_pairs_);
    return {at::cat(parts, 1), gates};
  }

  bool grows_queries(const BlockContext& context) const {
    const auto is_long = [&](int64_t length) { return length > spec_.query_growth.period; };
    return spec_.query_growth.rate > 0 &&
           (context.batch.cache || std::ranges::any_of(context.batch.sequence_lengths, is_long));
  }

  at::Tensor growth_at(const at::Tensor& positions) const {
    const auto& [rate, period] = spec_.query_growth;
    return (positions.floor_divide(period).add(1).log() * rate + 1).view({-1, 1, 1});
  }

  at::Tensor of_unit_size(const at::Tensor& heads, const BlockContext& context) const {
    return add_and_normalize(context.kernels, heads.flatten(0, 1), {},
                             heads.new_ones({spec_.head_size}), {},
                             {.epsilon = head_norms_.at(0).settings().epsilon})
        .out.view(heads.sizes());
  }

  AttentionSpec spec_;
  int64_t width_;
  bool split_;
  int64_t neighbouring_pairs_ = 0;  // that rotate; 0 if the pairs lie apart
  int64_t heads_ = 0;               // on this rank
  int64_t kv_heads_ = 0;
  Linear input_;
  std::vector<Norm> head_norms_;  // of the queries and the keys, or none
  ParameterList::Handle sinks_;
  Linear output_;
  DropoutSite weights_dropout_;
  DropoutSite output_dropout_;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(const AttentionSpec& spec, const Blueprint& blueprint,
                                  ParameterList& parameters, const std::string& prefix) {
  return std::make_unique<Attention>(spec, blueprint, parameters, prefix);
}

}  // namespace zerotrain
