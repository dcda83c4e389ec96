#include "kernels/attention/attention.h"

#include <ATen/TensorOperators.h>

#include "core/error.h"
#include "models/parallel/collectives.h"
#include "models/parallel/head_exchange.h"
#include "models/sublayers/attention_input.h"

namespace zerotrain {
namespace {

class Attention final : public Sublayer {
 public:
  Attention(const AttentionSpec& spec, const SublayerSite& site)
      : spec_(spec),
        hidden_size_(site.blueprint.architecture.hidden_size),
        tensor_parallel_(decide_tensor_parallel(site.blueprint.plan, site.prefix(),
                                                spec.input_modules, spec.output_module)),
        replication_(tensor_parallel_ ? Replication{} : site.blueprint.plan.replicated()),
        own_(tensor_parallel_ ? site.blueprint.plan.local_heads(spec.heads, spec.kv_heads)
                              : LocalHeads{{0, spec.heads}, {0, spec.kv_heads}, replication_}),
        exchange_({own_.query.size(), own_.key_value.size()},
                  fewest_query_heads({spec.heads, spec.kv_heads},
                                     tensor_parallel_ ? site.blueprint.position.tensor.size : 1),
                  site.blueprint.position),
        input_((spec.inputs == AttentionSpec::Inputs::kLatent
                    ? make_latent_projection
                    : make_qkv_projection)(spec, site,
                                           {own_.query, own_.key_value, replication_,
                                            own_.key_value_replication, tensor_parallel_})) {
    const auto& [blueprint, parameters, layer] = site;
    const Architecture& model = blueprint.architecture;
    const std::string prefix = site.prefix();
    if (!spec.query_norm.empty() && !spec.norms_span_heads) add_head_norms(site);
    if (!spec.sinks.empty()) {
      sinks_ =
          parameters.add(rows_of_tensor(blueprint, prefix + spec.sinks, {spec.heads}, {own_.query},
                                        replication_, {.deviation = model.initial_deviation}));
    }
    const Part values{spec.heads * spec.value_size(), own_.query.scaled(spec.value_size()),
                      replication_};
    output_ = {blueprint, parameters,
               to_residual(model, prefix + spec.output_module, values, spec.output_bias,
                           tensor_parallel_)};
    weights_dropout_ = {model.dropout.attention, prefix + "attention weights", own_.query.begin};
    output_dropout_ = {model.dropout.residual, prefix + "attention"};
  }

  at::Tensor operator()(const Tensors& weights, const SublayerInput& input,
                        const ForwardContext& context) const override {
    ProjectionInput x = input.normalized;
    if (tensor_parallel_) x.values = enter_parallel_region(x.values, context.mesh.tensor());
    HeadNorms norms;
    for (const Norm& norm : head_norms_) {
      norms.weights.push_back(norm.weight_in(weights));
      norms.settings = norm.settings();
    }
    auto [qkv, gates] = (*input_)(weights, x, input.shared, context);
    Heads heads = prepare_heads(context.kernels, std::exchange(qkv, {}), own_.query.size(), norms,
                                spec_.rope ? input.shared.rope.at(*spec_.rope) : at::Tensor());
    if (context.is_split) heads = of_all_tokens(heads, context);
    heads.sinks = exchange_.own_rows({sinks_.in(weights), &HeadShare::query}, context);
    at::Tensor mixed = context.cached != nullptr
                           ? cached_attention(context.kernels, heads, input.cache[0],
                                              context.cached->paged, spec_.scores)
                           : causal_attention(context.kernels, heads, context.tile.sequences,
                                              spec_.scores, dropout_of_weights(context));
    if (spec_.value_size() < spec_.head_size)
      mixed = mixed.unflatten(1, {heads.count(), spec_.head_size})
                  .slice(2, 0, spec_.value_size())
                  .flatten(1);
    if (context.is_split) mixed = exchange_.to_tokens(mixed, context);
    if (gates.defined()) mixed = mixed * gates;
    return output_dropout_(output_(weights, {mixed}, context), context);
  }

  // The kernel saves its queries, keys, values and result, and backward takes as much again for
  // their gradients. Under sequence parallelism those are of other heads and tokens than the rest.
  Cost cost(const PlannedBatch& batch) const override {
    const int64_t heads = own_.query.size();
    const int64_t kv_heads = own_.key_value.size();
    const int64_t size = spec_.head_size;
    const int64_t ranks = exchange_.ranks();
    const HeadCounts mixed = exchange_.most();
    const int64_t projected = (heads + 2 * kv_heads) * size;
    const int64_t operands = ranks * (2 * mixed.query + 2 * mixed.key_value) * size;
    const int64_t log_sum_exps = ranks * mixed.query * 4 / batch.element_bytes;
    const int64_t before_norms = head_norms_.empty() ? 0 : projected;
    const int64_t padding = size - spec_.value_size();
    const bool is_gated = spec_.inputs == AttentionSpec::Inputs::kGatedQueries;
    const int64_t results =
        (is_gated ? 1 : 0) + (is_gated && output_.saves_input() ? 1 : 0) +
        ((ranks > 1 || padding > 0) && (is_gated || output_.saves_input()) ? 1 : 0);
    const int64_t saved = before_norms + results * heads * spec_.value_size() + operands +
                          log_sum_exps + output_.total_adapter_rank() +
                          output_.values_saved_in_fp8();
    const AttentionShape shape{ranks * batch.tokens, mixed.query, mixed.key_value, size,
                               !spec_.sinks.empty()};
    const int64_t workspace =
        batch.gpu ? attention_workspace(shape, batch.element_bytes, spec_.scores) : 0;

    // The head norms, RoPE and the gates each move the heads once, as does each side of an
    // exchange.
    const int64_t moves =
        (head_norms_.empty() && !spec_.rope ? 0 : 1) + (is_gated ? 2 : 0) + (ranks > 1 ? 2 : 0);
    Operations operations{.attentions = {{mixed.query, size, spec_.scores.window}},
                          .elementwise = {batch.bytes_of(2 * moves * projected),
                                          batch.bytes_of((2 * moves + 1) * projected),
                                          moves + (ranks > 1 ? 2 * ranks : 0)}};
    operations.add(output_.operations(), batch.tokens);
    Cost total{
        .saved_bytes = batch.bytes_of(saved),
        .scratch_bytes = batch.bytes_of(operands) + workspace,
        .flops = batch.tokens * output_.flops_per_token(),
        // Two matmuls, of which the causal mask leaves half.
        .flops_per_squared_length = matmul_flops(heads * (size - padding / 2), /*trains=*/true),
        .all_reduces = Cost::of_region(tensor_parallel_, batch.bytes_of(hidden_size_)),
        .head_exchanges =
            Cost::of_region(ranks > 1, batch.bytes_of(operands - ranks * mixed.query * padding)),
        .operations = operations};
    total.add(input_->cost(batch));
    return total;
  }

  std::vector<CachedTensor> cached_tensors() const override {
    return {{.per_token = true, .row = {2 * own_.key_value.size(), spec_.head_size}}};
  }

 private:
  Heads of_all_tokens(const Heads& heads, const ForwardContext& context) const {
    const at::Tensor qkv = exchange_.to_heads({{heads.parts[0].flatten(1), &HeadShare::query},
                                               {heads.parts[1].flatten(1), &HeadShare::key_value},
                                               {heads.parts[2].flatten(1), &HeadShare::key_value}},
                                              context);
    return Heads::of(qkv.unflatten(1, {-1, spec_.head_size}), exchange_.own(context).query.size());
  }

  Dropout dropout_of_weights(const ForwardContext& context) const {
    Dropout dropout = weights_dropout_.in(context);
    if (context.is_split) dropout.row_keys = context.tile.dropout_keys;
    dropout.first += exchange_.own(context).query.begin;
    return dropout;
  }

  // Shared keys travel as they were projected, so a layer that takes them uses the source layer's
  // key norm.
  void add_head_norms(const SublayerSite& site) {
    ZEROTRAIN_ASSERT(!spec_.rotates_neighbours);  // the norms' weights are not reordered
    const Blueprint& blueprint = site.blueprint;
    const std::string prefix = site.prefix();
    const std::string of_keys = spec_.inputs == AttentionSpec::Inputs::kQueries
                                    ? blueprint.architecture.names.of_layer(spec_.kv_source_layer)
                                    : prefix;
    const std::string queries = spec_.input_modules[0] + ".weight";
    blueprint.plan.partitions({{{of_keys + queries}, PartitionType::kColumn},
                               {{prefix + queries}, PartitionType::kColumn}});
    Replication of_all_heads = blueprint.plan.replicated();
    of_all_heads.partial_gradient = tensor_parallel_;
    for (const std::string& module : {prefix + spec_.query_norm, of_keys + spec_.key_norm})
      head_norms_.emplace_back(blueprint, site.parameters,
                               Norm::Spec{module, spec_.head_size, of_all_heads});
  }

  AttentionSpec spec_;
  int64_t hidden_size_;
  bool tensor_parallel_;
  Replication replication_;
  LocalHeads own_;  // this rank's heads
  HeadExchange exchange_;
  std::unique_ptr<AttentionInput> input_;
  std::vector<Norm> head_norms_;  // for the queries and for the keys, or none
  ParameterList::Handle sinks_;
  Linear output_;
  DropoutSite weights_dropout_;
  DropoutSite output_dropout_;
};

}  // namespace

std::unique_ptr<Sublayer> make_sublayer(const AttentionSpec& spec, const SublayerSite& site) {
  return std::make_unique<Attention>(spec, site);
}

}  // namespace zerotrain
