#include "models/sublayers/qkv_projection.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

namespace zerotrain {
namespace {

using Inputs = AttentionSpec::Inputs;

std::vector<Part> input_parts(Inputs inputs, const Part& query, const Part& key_value) {
  const auto widened = [&](int64_t times) {
    return Part{times * query.size, query.local.scaled(times), query.replication};
  };
  if (inputs == Inputs::kByHead) return {widened(3)};
  if (inputs == Inputs::kQueries) return {query};
  if (inputs == Inputs::kKeysAsValues) return {query, key_value};
  return {inputs == Inputs::kGatedQueries ? widened(2) : query, key_value, key_value};
}

// The RoPE kernel wants the first element of every pair, and then the second of every pair. No
// score changes, since queries and keys are reordered alike.
at::Tensor with_pairs_apart(const at::Tensor& heads, int64_t pairs) {
  const Tensors parts = heads.split_with_sizes({2 * pairs, heads.size(2) - 2 * pairs}, 2);
  return at::cat({parts[0].unflatten(2, {pairs, 2}).mT().flatten(2), parts[1]}, 2);
}

at::Tensor rms_normalized(const Kernels& kernels, const at::Tensor& heads, double epsilon) {
  return add_and_normalize(kernels, heads.flatten(0, 1), {}, heads.new_ones({heads.size(2)}), {},
                           {.epsilon = epsilon})
      .out.view(heads.sizes());
}

}  // namespace

QkvProjection::QkvProjection(const AttentionSpec& spec, const SublayerSite& site, const Part& query,
                             const Part& key_value, bool tensor_parallel)
    : spec_(spec),
      heads_(query.local.size() / spec.head_size),
      kv_heads_(key_value.local.size() / spec.head_size),
      neighbouring_pairs_(spec.rotates_neighbours
                              ? std::ssize(site.blueprint.architecture.rope[0].frequencies)
                              : 0),
      norm_epsilon_(site.blueprint.architecture.norm_epsilon),
      linear_(site.blueprint, site.parameters,
              from_residual(site.blueprint.architecture,
                            projections_of(site.prefix(), spec.input_modules,
                                           input_parts(spec.inputs, query, key_value)),
                            spec.input_bias, tensor_parallel)) {}

QkvProjection::Result QkvProjection::operator()(const Tensors& weights, const ProjectionInput& x,
                                                Residual& shared,
                                                const ForwardContext& context) const {
  Result result = arranged(linear_(weights, x, context), shared, context);
  if (spec_.is_kv_source) {
    shared.shared_kv.at(spec_.rope.value()) =
        result.qkv.slice(1, heads_).clone(at::MemoryFormat::Contiguous);
  }
  return result;
}

QkvProjection::Result QkvProjection::arranged(const at::Tensor& projected, const Residual& shared,
                                              const ForwardContext& context) const {
  const at::Tensor all =
      projected.unflatten(1, {projected.size(1) / spec_.head_size, spec_.head_size});
  if (spec_.inputs == Inputs::kByHead)
    return {all.unflatten(1, {heads_, 3}).transpose(1, 2).flatten(1, 2)};
  if (spec_.inputs == Inputs::kQueries)
    return {at::cat({all, shared.shared_kv.at(spec_.rope.value())}, 1)};
  const bool is_ready = spec_.inputs == Inputs::kQueriesKeysValues && !spec_.normalizes_values &&
                        neighbouring_pairs_ == 0 && !grows_queries(context.batch);
  return is_ready ? Result{all} : adjusted(all, context);
}

QkvProjection::Result QkvProjection::adjusted(const at::Tensor& all,
                                              const ForwardContext& context) const {
  const int64_t values = spec_.inputs == Inputs::kKeysAsValues ? 0 : kv_heads_;
  Tensors parts = all.split_with_sizes({all.size(1) - kv_heads_ - values, kv_heads_, values}, 1);
  at::Tensor gates;
  if (spec_.inputs == Inputs::kGatedQueries) {
    const Tensors halves = parts[0].unflatten(1, {heads_, 2}).unbind(2);
    parts[0] = halves[0];
    gates = halves[1].sigmoid().flatten(1);
  }
  if (grows_queries(context.batch))
    parts[0] = parts[0] * query_growth_at(context.batch.positions).to(all.scalar_type());
  if (values == 0) parts[2] = parts[1];
  if (spec_.normalizes_values) parts[2] = rms_normalized(context.kernels, parts[2], norm_epsilon_);
  for (size_t i = 0; neighbouring_pairs_ > 0 && i < 2; ++i)
    parts[i] = with_pairs_apart(parts[i], neighbouring_pairs_);
  return {at::cat(parts, 1), gates};
}

// The factor is 1 throughout the first period.
bool QkvProjection::grows_queries(const TokenBatch& batch) const {
  const auto is_long = [&](int64_t length) { return length > spec_.query_growth.period; };
  return spec_.query_growth.rate > 0 && std::ranges::any_of(batch.sequences.key_lengths(), is_long);
}

at::Tensor QkvProjection::query_growth_at(const at::Tensor& positions) const {
  const auto& [rate, period] = spec_.query_growth;
  return (positions.floor_divide(period).add(1).log() * rate + 1).view({-1, 1, 1});
}

}  // namespace zerotrain
