// The queries, keys and values of multi-head latent attention (MLA). Every tensor-parallel rank
// computes the latents, and projects its own heads from them.
#include "kernels/autograd.h"
#include "models/sublayers/attention_input.h"

namespace zerotrain {
namespace {

using Latent = AttentionSpec::Latent;

// Copies what the projections give into the heads that attention takes, and their gradients back.
// A head gets its rotated part first, with the pairs apart as the RoPE kernel wants them. No score
// changes, since queries and keys are reordered alike. Zeros pad the keys or the values.
class HeadAssembly {
 public:
  HeadAssembly(const AttentionSpec& spec, int64_t heads)
      : heads_(heads),
        head_size_(spec.head_size),
        plain_(spec.latent.plain_size),
        rotated_(spec.latent.rotated_size),
        values_(spec.latent.value_size),
        rotates_neighbours_(spec.rotates_neighbours) {}

  // `projected` are the queries, the plain keys with the values, and the keys' rotated part.
  at::Tensor operator()(const Tensors& projected) const {
    return record(projected, [&]() -> Recorded {
      const at::Tensor qkv = projected[0].new_empty({projected[0].size(0), 3 * heads_, head_size_});
      qkv.slice(1, 0, 2 * heads_).slice(2, plain_ + rotated_).zero_();
      qkv.slice(1, 2 * heads_).slice(2, values_).zero_();
      for (const auto& [place, part] : pairs(qkv, projected)) place.copy_(part);
      return {{qkv}, [*this](const Tensors& gradients) { return backward(gradients[0]); }};
    })[0];
  }

 private:
  Tensors backward(const at::Tensor& d_qkv) const {
    Tensors d;
    for (const int64_t width :
         {heads_ * (plain_ + rotated_), heads_ * (plain_ + values_), rotated_})
      d.push_back(d_qkv.new_empty({d_qkv.size(0), width}));
    for (const auto& [place, part] : pairs(d_qkv, d))
      part.copy_(part.size(1) == heads_ ? place : place.sum(1, /*keepdim=*/true));
    return d;
  }

  // Views of each part in `qkv`, and in `projected`.
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs(const at::Tensor& qkv,
                                                       const Tensors& projected) const {
    const Tensors heads = qkv.split(heads_, 1);
    const at::Tensor queries = projected[0].unflatten(1, {heads_, plain_ + rotated_});
    const at::Tensor keys_and_values = projected[1].unflatten(1, {heads_, plain_ + values_});
    const auto rotated = [&](const at::Tensor& place, const at::Tensor& part) {
      return std::pair(place.narrow(2, 0, rotated_).unflatten(2, {2, rotated_ / 2}),
                       rotates_neighbours_ ? part.unflatten(2, {rotated_ / 2, 2}).mT()
                                           : part.unflatten(2, {2, rotated_ / 2}));
    };
    return {rotated(heads[0], queries.slice(2, plain_)),
            rotated(heads[1], projected[2].unsqueeze(1)),
            {heads[0].narrow(2, rotated_, plain_), queries.narrow(2, 0, plain_)},
            {heads[1].narrow(2, rotated_, plain_), keys_and_values.narrow(2, 0, plain_)},
            {heads[2].narrow(2, 0, values_), keys_and_values.slice(2, plain_)}};
  }

  int64_t heads_;
  int64_t head_size_;
  int64_t plain_;
  int64_t rotated_;
  int64_t values_;
  bool rotates_neighbours_;
};

class LatentProjection final : public AttentionInput {
 public:
  LatentProjection(const AttentionSpec& spec, const SublayerSite& site, const Share& share)
      : latent_(spec.latent),
        hidden_size_(site.blueprint.architecture.hidden_size),
        channels_(3 * share.query.size() * spec.head_size),
        assembly_(spec, share.query.size()) {
    const auto& [blueprint, parameters, layer] = site;
    const std::string prefix = site.prefix();
    Replication of_all_heads = blueprint.plan.replicated();
    of_all_heads.partial_gradient = share.tensor_parallel;
    std::vector<Projection> latents;
    const auto add_latent = [&](const std::string& module, int64_t size, const std::string& norm,
                                int64_t rank) {
      site.blueprint.plan.partitions({{{prefix + module + ".weight"}, PartitionType::kNone}});
      latents.push_back({prefix + module, size, {0, size}, of_all_heads});
      return Norm(site.blueprint, site.parameters,
                  {.module = prefix + norm,
                   .size = rank,
                   .replication = of_all_heads,
                   .epsilon = latent_.norm_epsilon});
    };
    if (latent_.query_rank > 0)
      query_norm_ = add_latent(latent_.query_module, latent_.query_rank, latent_.query_norm,
                               latent_.query_rank);
    kv_norm_ = add_latent(latent_.kv_module, latent_.kv_rank + latent_.rotated_size,
                          latent_.kv_norm, latent_.kv_rank);
    latents_ = {
        blueprint, parameters,
        from_residual(blueprint.architecture, latents, spec.input_bias, share.tensor_parallel)};

    const auto to_heads = [&](const std::string& module, int64_t inputs, int64_t size) {
      return Linear(site.blueprint, site.parameters,
                    {{{prefix + module, spec.heads * size, share.query.scaled(size),
                       share.query_replication}},
                     inputs,
                     {0, inputs},
                     /*bias=*/false,
                     site.blueprint.architecture.initial_deviation,
                     share.tensor_parallel});
    };
    queries_ = to_heads(spec.input_modules[0], query_norm_ ? latent_.query_rank : hidden_size_,
                        latent_.plain_size + latent_.rotated_size);
    keys_and_values_ =
        to_heads(spec.input_modules[1], latent_.kv_rank, latent_.plain_size + latent_.value_size);
  }

  Result operator()(const Tensors& weights, const ProjectionInput& x, Residual& /*shared*/,
                    const ForwardContext& context) const override {
    const Tensors latents =
        latents_(weights, x, context)
            .split_with_sizes({latent_.query_rank, latent_.kv_rank, latent_.rotated_size}, 1);
    const auto normalized = [&](const Norm& norm, const at::Tensor& latent) {
      return norm.as_projection_input(norm(weights, latent, {}, context), weights, context);
    };
    return {assembly_(
        {queries_(weights, query_norm_ ? normalized(*query_norm_, latents[0]) : x, context),
         keys_and_values_(weights, normalized(kv_norm_.value(), latents[1]), context),
         latents[2]})};
  }

  // It saves each latent before and after its norm.
  Cost cost(const PlannedBatch& batch) const override {
    const int64_t saved = values_saved_by(latents_, hidden_size_, batch) + latent_.query_rank +
                          latent_.kv_rank + values_saved_by(queries_, latent_.query_rank, batch) +
                          values_saved_by(keys_and_values_, latent_.kv_rank, batch);
    const int64_t moved = 2 * batch.bytes_of(channels_);
    Cost total{.saved_bytes = batch.bytes_of(saved),
               .operations = {.elementwise = {moved, moved, 10}}};
    for (const Linear* linear : {&latents_, &queries_, &keys_and_values_}) {
      total.flops += batch.tokens * linear->flops_per_token();
      total.operations.add(linear->operations(), batch.tokens);
    }
    return total;
  }

 private:
  Latent latent_;
  int64_t hidden_size_;
  int64_t channels_;  // of this rank's queries, keys and values
  HeadAssembly assembly_;
  Linear latents_;
  std::optional<Norm> query_norm_;
  std::optional<Norm> kv_norm_;
  Linear queries_;
  Linear keys_and_values_;
};

}  // namespace

std::unique_ptr<AttentionInput> make_latent_projection(const AttentionSpec& spec,
                                                       const SublayerSite& site,
                                                       const AttentionInput::Share& share) {
  return std::make_unique<LatentProjection>(spec, site, share);
}

}  // namespace zerotrain
