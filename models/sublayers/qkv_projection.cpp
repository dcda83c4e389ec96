// Queries, keys and values that are projected straight from the hidden states.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include "models/parallel/collectives.h"
#include "models/sublayers/attention_input.h"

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

// The norms of OLMo and MiniMax: one takes all of a token's queries, and the other all its keys.
class NormsAcrossHeads {
 public:
  NormsAcrossHeads(const AttentionSpec& spec, const SublayerSite& site,
                   const std::array<Part, 2>& parts, bool tensor_parallel)
      : parts_(parts), tensor_parallel_(tensor_parallel) {
    const std::array modules = {spec.query_norm, spec.key_norm};
    for (size_t i = 0; i < parts.size(); ++i) {
      norms_.emplace_back(site.blueprint, site.parameters,
                          Norm::Spec{.module = site.prefix() + modules[i],
                                     .size = parts[i].size,
                                     .replication = parts[i].replication,
                                     .local = parts[i].local});
    }
  }

  // Replaces the first two of `heads`.
  void apply(const Tensors& weights, Tensors& heads, const ForwardContext& context) const {
    const Tensors rows = {heads[0].flatten(1).contiguous(), heads[1].flatten(1).contiguous()};
    const Tensors factors = tensor_parallel_ ? corrections(rows, context) : Tensors();
    for (size_t i = 0; i < rows.size(); ++i) {
      at::Tensor normalized = norms_[i](weights, rows[i], {}, context).out;
      if (tensor_parallel_) normalized = (normalized * factors[i]).to(normalized.scalar_type());
      heads[i] = normalized.view_as(heads[i]);
    }
  }

  Cost cost(const PlannedBatch& batch) const {
    const int64_t bytes = batch.bytes_of(parts_[0].local.size() + parts_[1].local.size());
    const int64_t copies = tensor_parallel_ ? 2 : 1;
    return {
        .saved_bytes = copies * bytes,
        .all_reduces = Cost::of_region(tensor_parallel_, 2 * batch.tokens * int64_t{sizeof(float)}),
        .operations = {.elementwise = {7 * copies * bytes, 7 * copies * bytes, 5 * copies}}};
  }

 private:
  // A tensor-parallel rank normalises its own heads. These factors, [tokens, 1] each, turn that
  // into the norm over all heads. Of the ranks that share a key head, one counts it.
  Tensors corrections(const Tensors& rows, const ForwardContext& context) const {
    Tensors own;
    Tensors terms;
    for (size_t i = 0; i < rows.size(); ++i) {
      const at::Tensor squares =
          at::linalg_vector_norm(rows[i], 2, 1, /*keepdim=*/true, at::kFloat).square();
      own.push_back(squares / parts_[i].local.size());
      terms.push_back(
          squares * (parts_[i].replication.primary ? 1 / static_cast<double>(parts_[i].size) : 0));
    }
    Communicator& group = context.mesh.tensor();
    const at::Tensor all =
        enter_parallel_region(leave_parallel_region(at::stack(terms), group), group);
    const double epsilon = norms_[0].settings().epsilon;
    return ((at::stack(own) + epsilon) / (all + epsilon)).sqrt().unbind();
  }

  std::array<Part, 2> parts_;
  bool tensor_parallel_;
  std::vector<Norm> norms_;
};

class QkvProjection final : public AttentionInput {
 public:
  QkvProjection(const AttentionSpec& spec, const SublayerSite& site, const Share& share)
      : spec_(spec),
        hidden_size_(site.blueprint.architecture.hidden_size),
        heads_(share.query.size()),
        kv_heads_(share.key_value.size()),
        neighbouring_pairs_(spec.rotates_neighbours
                                ? std::ssize(site.blueprint.architecture.rope[0].frequencies)
                                : 0),
        norm_epsilon_(site.blueprint.architecture.norm_epsilon) {
    const int64_t size = spec.head_size;
    const Part query{spec.heads * size, share.query.scaled(size), share.query_replication};
    const Part key_value{spec.kv_heads * size, share.key_value.scaled(size),
                         share.key_value_replication};
    linear_ = {site.blueprint, site.parameters,
               from_residual(site.blueprint.architecture,
                             projections_of(site.prefix(), spec.input_modules,
                                            input_parts(spec.inputs, query, key_value)),
                             spec.input_bias, share.tensor_parallel)};
    if (spec.norms_span_heads)
      norms_.emplace(spec, site, std::array{query, key_value}, share.tensor_parallel);
  }

  Result operator()(const Tensors& weights, const ProjectionInput& x, Residual& shared,
                    const ForwardContext& context) const override {
    Result result = arranged(weights, linear_(weights, x, context), shared, context);
    if (spec_.is_kv_source) {
      shared.shared_kv.at(spec_.rope.value()) =
          result.qkv.slice(1, heads_).clone(at::MemoryFormat::Contiguous);
    }
    return result;
  }

  Cost cost(const PlannedBatch& batch) const override {
    Cost total = norms_ ? norms_->cost(batch) : Cost();
    const int64_t before_norm = spec_.normalizes_values ? kv_heads_ * spec_.head_size : 0;
    total.saved_bytes +=
        batch.bytes_of(values_saved_by(linear_, hidden_size_, batch) + before_norm);
    total.flops = batch.tokens * linear_.flops_per_token();
    total.operations.add(linear_.operations(), batch.tokens);
    return total;
  }

 private:
  Result arranged(const Tensors& weights, const at::Tensor& projected, const Residual& shared,
                  const ForwardContext& context) const {
    const at::Tensor all =
        projected.unflatten(1, {projected.size(1) / spec_.head_size, spec_.head_size});
    if (spec_.inputs == Inputs::kByHead)
      return {all.unflatten(1, {heads_, 3}).transpose(1, 2).flatten(1, 2)};
    if (spec_.inputs == Inputs::kQueries)
      return {at::cat({all, shared.shared_kv.at(spec_.rope.value())}, 1)};
    const bool is_ready = spec_.inputs == Inputs::kQueriesKeysValues && !spec_.normalizes_values &&
                          !norms_ && neighbouring_pairs_ == 0 && !grows_queries(context.batch);
    return is_ready ? Result{all} : adjusted(weights, all, context);
  }

  // Serves the families that change some of the heads before the head norms.
  Result adjusted(const Tensors& weights, const at::Tensor& all,
                  const ForwardContext& context) const {
    const int64_t values = spec_.inputs == Inputs::kKeysAsValues ? 0 : kv_heads_;
    Tensors parts = all.split_with_sizes({all.size(1) - kv_heads_ - values, kv_heads_, values}, 1);
    at::Tensor gates;
    if (spec_.inputs == Inputs::kGatedQueries) {
      const Tensors halves = parts[0].unflatten(1, {heads_, 2}).unbind(2);
      parts[0] = halves[0];
      gates = halves[1].sigmoid().flatten(1);
    }
    if (norms_ && all.size(0) > 0) norms_->apply(weights, parts, context);
    if (grows_queries(context.batch))
      parts[0] = parts[0] * query_growth_at(context.batch.positions).to(all.scalar_type());
    if (values == 0) parts[2] = parts[1];
    if (spec_.normalizes_values)
      parts[2] = rms_normalized(context.kernels, parts[2], norm_epsilon_);
    for (size_t i = 0; neighbouring_pairs_ > 0 && i < 2; ++i)
      parts[i] = with_pairs_apart(parts[i], neighbouring_pairs_);
    return {at::cat(parts, 1), gates};
  }

  // The factor is 1 throughout the first period.
  bool grows_queries(const TokenBatch& batch) const {
    const auto is_long = [&](int64_t length) { return length > spec_.query_growth.period; };
    return spec_.query_growth.rate > 0 &&
           std::ranges::any_of(batch.sequences.key_lengths(), is_long);
  }

  at::Tensor query_growth_at(const at::Tensor& positions) const {
    const auto& [rate, period] = spec_.query_growth;
    return (positions.floor_divide(period).add(1).log() * rate + 1).view({-1, 1, 1});
  }

  AttentionSpec spec_;
  int64_t hidden_size_;
  int64_t heads_;  // on this rank
  int64_t kv_heads_;
  int64_t neighbouring_pairs_;  // RoPE's pairs, if a pair's elements are adjacent; else 0
  double norm_epsilon_;
  Linear linear_;
  std::optional<NormsAcrossHeads> norms_;
};

}  // namespace

std::unique_ptr<AttentionInput> make_qkv_projection(const AttentionSpec& spec,
                                                    const SublayerSite& site,
                                                    const AttentionInput::Share& share) {
  return std::make_unique<QkvProjection>(spec, site, share);
}

}  // namespace zerotrain
