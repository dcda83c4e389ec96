// The flash, the memory-efficient and cuDNN's kernel, forward and backward, in fp32. As on a GPU,
// backward trusts the output and the logsumexp that it is given.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/rand.h>
#include <cuda_runtime_api.h>

#include <cmath>
#include <map>

#include "tests/simulator/machine.h"
#include "tests/simulator/operators/call.h"

namespace simulator {
namespace {

using at::Tensor;

constexpr const char* kCudnnForward = "aten::_scaled_dot_product_cudnn_attention";
constexpr const char* kCudnnBackward = "aten::_scaled_dot_product_cudnn_attention_backward";

// Queries, keys and values are [batch, tokens, heads, size], or with `starts` [(1,) tokens, ...].
struct Problem {
  Tensor query, key, value;
  Tensor bias;
  Tensor query_starts, key_starts;
  int64_t most_queries = 0;
  double scale = 1;
  double dropout = 0;
  // The window is counted from a query's own key, which is on the diagonal that ends at the last
  // key, unless `from_top_left`.
  std::optional<int64_t> keys_before, keys_after;
  bool from_top_left = false;
  // Given offsets, the memory-efficient kernel's forward draws one dropout mask for all heads and
  // sequences, and its backward does not (pytorch#115590).
  bool forward_shares_masks = false;

  bool is_ragged() const { return query_starts.defined() && query_starts.numel() > 0; }
  int64_t sequences() const { return is_ragged() ? query_starts.numel() - 1 : query.size(0); }

  // Returns one sequence, as [heads, tokens, size].
  Tensor part(const Tensor& all, const Tensor& starts, int64_t sequence) const {
    if (!is_ragged()) return all[sequence].transpose(0, 1);
    const int32_t* start = starts.const_data_ptr<int32_t>() + sequence;
    const Tensor tokens = all.dim() == 4 ? all[0] : all;
    return tokens.narrow(0, start[0], start[1] - start[0]).transpose(0, 1);
  }
  Tensor of_queries(const Tensor& all, int64_t at) const { return part(all, query_starts, at); }
  Tensor of_keys(const Tensor& all, int64_t at) const { return part(all, key_starts, at); }

  // Returns [heads, queries, 1]. Flash packs the log-sum-exps of ragged sequences, and the
  // memory-efficient kernel pads them.
  Tensor log_sum_exps(const Tensor& all, int64_t sequence) const {
    if (all.dim() == 2) return of_queries(all.t().unsqueeze(2), sequence);
    return all[sequence].narrow(1, 0, of_queries(query, sequence).size(1)).unsqueeze(2);
  }
};

struct Sequence {
  Sequence(const Problem& problem, int64_t index)
      : sharing(problem.query.size(-2) / problem.key.size(-2)),
        query(problem.of_queries(problem.query, index).to(at::kFloat)),
        key(problem.of_keys(problem.key, index).to(at::kFloat).repeat_interleave(sharing, 0)),
        value(problem.of_keys(problem.value, index).to(at::kFloat).repeat_interleave(sharing, 0)),
        scores(query.bmm(key.mT()).mul_(problem.scale)) {
    if (problem.is_ragged() && query.size(1) > problem.most_queries)
      fault("attention is given a sequence of ", query.size(1), ", and told that the longest has ",
            problem.most_queries);
    if (problem.bias.defined()) scores.add_(problem.bias[index]);
    const int64_t diagonal = problem.from_top_left ? 0 : key.size(1) - query.size(1);
    const Tensor seen = scores.new_ones({query.size(1), key.size(1)}, at::kBool);
    if (problem.keys_after) seen.tril_(diagonal + *problem.keys_after);
    if (problem.keys_before) seen.triu_(diagonal - *problem.keys_before);
    scores.masked_fill_(seen.logical_not(), -INFINITY);
  }

  // What dropout multiplies the weights by.
  Tensor kept(double dropout, int64_t seed) const {
    if (dropout == 0) return scores.new_ones({});
    return at::rand(scores.sizes(), at::detail::createCPUGenerator(seed)).ge(dropout) /
           (1 - dropout);
  }

  Tensor summed_over_sharing(const Tensor& gradient) const {
    return gradient.unflatten(0, {-1, sharing}).sum(1);
  }

  int64_t sharing;
  Tensor query, key, value, scores;
};

Problem common_problem(const Call& call) {
  for (const char* name : {"seqused_k", "seqlen_k", "alibi_slopes", "block_table"}) {
    if (call.tensor(name).defined()) fault("attention's ", name, " is not simulated");
  }
  const Tensor query = call.tensor("query");
  return {.query = query,
          .key = call.tensor("key"),
          .value = call.tensor("value"),
          .scale = call["scale"].toOptional<double>().value_or(1 / std::sqrt(query.size(-1))),
          .dropout = call["dropout_p"].toDouble()};
}

std::optional<int64_t> unless_negative(const c10::IValue& value) {
  return value.isNone() || value.toInt() < 0 ? std::nullopt : std::optional(value.toInt());
}

Problem flash_problem(const Call& call) {
  Problem problem = common_problem(call);
  problem.query_starts = call.tensor("cum_seq_q");
  problem.key_starts = call.tensor("cum_seq_k");
  problem.most_queries = call["max_q"].toInt();
  problem.keys_before = unless_negative(call["window_size_left"]);
  problem.keys_after = call["is_causal"].toBool() ? 0 : unless_negative(call["window_size_right"]);
  return problem;
}

Problem efficient_problem(const Call& call) {
  if (!call["window_size"].isNone() || call["bias_requires_grad"].toOptional<bool>() == true)
    fault("the memory-efficient attention's window and its bias's gradient are not simulated");
  Problem problem = common_problem(call);
  problem.bias = call.tensor("bias");
  problem.query_starts = call.tensor("cu_seqlens_q");
  problem.key_starts = call.tensor("cu_seqlens_k");
  problem.most_queries = unless_negative(call["max_seqlen_q"]).value_or(0);
  if (call["custom_mask_type"].toInt() != 0) problem.keys_after = 0;
  problem.from_top_left = call["custom_mask_type"].toInt() == 1;
  problem.forward_shares_masks = problem.is_ragged() && problem.dropout > 0;
  const int64_t scores = problem.query.numel() / problem.query.size(-1) * problem.key.size(1);
  if (problem.dropout > 0 && !problem.is_ragged() && scores > INT32_MAX)
    fault("the memory-efficient attention's dropout offsets overflow at ", scores, " scores");
  return problem;
}

// As on a GPU, forward leaves its dropout's seed for backward.
int64_t& seed_in(const Tensor& random_state) {
  return *static_cast<int64_t*>(random_state.data_ptr());
}

template <Problem (*Read)(const Call&)>
void forward(const Call& call) {
  const Problem problem = Read(call);
  const auto seed = static_cast<int64_t>(call.random_key.value_or(0));
  if (problem.dropout > 0) seed_in(call.results[2].toTensor()) = seed;
  const Tensor all_log_sum_exps = call.results[1].toTensor();
  const bool keeps_log_sum_exps = all_log_sum_exps.defined() && all_log_sum_exps.numel() > 0;
  if (keeps_log_sum_exps) all_log_sum_exps.fill_(INFINITY);  // in the padding
  for (int64_t i = 0; i < problem.sequences(); ++i) {
    const Sequence sequence(problem, i);
    const Tensor log_sum_exps = sequence.scores.logsumexp(2, /*keepdim=*/true);
    const Tensor weights = sequence.scores.sub_(log_sum_exps).exp_();
    const Tensor kept = problem.forward_shares_masks ? sequence.kept(problem.dropout, seed)[0]
                                                     : sequence.kept(problem.dropout, seed + i);
    problem.of_queries(call.results[0].toTensor(), i).copy_(weights.mul_(kept).bmm(sequence.value));
    if (keeps_log_sum_exps) problem.log_sum_exps(all_log_sum_exps, i).copy_(log_sum_exps);
  }
}

template <Problem (*Read)(const Call&)>
void backward(const Call& call) {
  const Problem problem = Read(call);
  const char* state = call["rng_state"].isNone() ? "philox_seed" : "rng_state";
  const int64_t seed = problem.dropout > 0 ? seed_in(call.tensor(state)) : 0;
  for (int64_t i = 0; i < problem.sequences(); ++i) {
    const Sequence sequence(problem, i);
    const Tensor d_out = problem.of_queries(call.arguments[0].toTensor(), i).to(at::kFloat);
    const Tensor along_out = (d_out * problem.of_queries(call.tensor("out"), i)).sum(2, true);
    const Tensor weights =
        sequence.scores.sub_(problem.log_sum_exps(call.tensor("logsumexp"), i)).exp_();
    const Tensor kept = sequence.kept(problem.dropout, seed + i);
    const Tensor d_scores =
        d_out.bmm(sequence.value.mT()).mul_(kept).sub_(along_out).mul_(weights).mul_(problem.scale);
    problem.of_queries(call.results[0].toTensor(), i).copy_(d_scores.bmm(sequence.key));
    problem.of_keys(call.results[1].toTensor(), i)
        .copy_(sequence.summed_over_sharing(d_scores.mT().bmm(sequence.query)));
    problem.of_keys(call.results[2].toTensor(), i)
        .copy_(sequence.summed_over_sharing(weights.mul_(kept).mT().bmm(d_out)));
  }
}

// With less than 144 KiB of shared memory, LibTorch's host code launches nothing for wide heads
// with dropout, and raises no error.
void flash_backward(const Call& call) {
  cudaDeviceProp gpu{};
  cudaGetDeviceProperties(&gpu, 0);
  if (call["dropout_p"].toDouble() == 0 || call.tensor("query").size(-1) <= 192 ||
      gpu.sharedMemPerBlockOptin >= 144 << 10)
    return backward<flash_problem>(call);
  for (const c10::IValue& gradient : call.results) gradient.toTensor().fill_(NAN);
}

// Adapts a computation to the operators that have heads before tokens. cuDNN's logsumexp ends in a
// dimension of 1.
template <Computation Compute>
void with_heads_first(const Call& call) {
  Call turned = call;
  for (auto* values : {&turned.arguments, &turned.results}) {
    for (c10::IValue& value : *values) {
      if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().dim() != 4) continue;
      const Tensor tensor = value.toTensor();
      value = tensor.size(3) == 1 ? tensor.squeeze(3) : tensor.transpose(1, 2);
    }
  }
  Compute(turned);
}

Problem cudnn_problem(const Call& call) {
  Problem problem = common_problem(call);
  if (call["is_causal"].toBool()) problem.keys_after = 0;
  problem.from_top_left = true;
  return problem;
}

// The limits are those of LibTorch's can_use_cudnn_attention.
void check_for_cudnn(const Call& call) {
  if (call.tensor("attn_bias").defined() || call["dropout_p"].toDouble() > 0)
    fault("cuDNN's attention with a bias or dropout is not simulated");
  TORCH_CHECK(Machine::current().specification().capability >= 80, "cuDNN needs Ampere");
  for (const char* name : {"query", "key", "value"}) {
    const Tensor part = call.tensor(name);
    TORCH_CHECK(part.dim() == 4 && part.element_size() == 2 && part.size(2) > 1 &&
                    part.size(3) <= 128 && part.size(3) % 8 == 0 && part.stride(3) == 1 &&
                    call.tensor("query").size(1) % part.size(1) == 0,
                "cuDNN has no plan for this ", name);
    if (reinterpret_cast<uintptr_t>(part.const_data_ptr()) % 16 != 0)
      fault("cuDNN's ", name, " does not start on a 16-byte boundary");
  }
}

// LibTorch keeps a plan for each thread and each layout of the queries, keys and values. A plan of
// backward also fixes the other operands' strides, which LibTorch does not compare.
void use_cudnn_plan(const Call& call) {
  const auto layout_of = [&](std::initializer_list<const char*> names) {
    std::string layout;
    for (const char* name : names) {
      if (const Tensor part = call.tensor(name); part.defined())
        layout += c10::str(part.dtype(), part.sizes(), part.strides());
    }
    return layout;
  };
  thread_local std::map<std::string, std::string> plans;
  const std::string others = layout_of({"grad_out", "out", "logsumexp"});
  const auto [plan, is_new] =
      plans.try_emplace(c10::str(call.schema.name(), call["compute_log_sumexp"],
                                 layout_of({"query", "key", "value"})),
                        others);
  if (is_new) dry_run()->work.value().count(Count::kCudnnPlans);
  if (plan->second != others)
    fault("cuDNN's plan was built for ", plan->second, ", and is given ", others);
}

std::vector<c10::IValue> launch_cudnn_forward(const Call& call) {
  check_for_cudnn(call);
  const Tensor query = call.tensor("query");
  const Tensor log_sum_exps =
      call["compute_log_sumexp"].toBool()
          ? query.new_empty({query.size(0), query.size(1), query.size(2), 1}, at::kFloat)
          : Tensor();
  const Tensor seed = query.new_empty({}, at::kLong);
  const Tensor out = at::empty_like(query).fill_(1);
  use_cudnn_plan(call);
  return {out,  log_sum_exps, Tensor(), Tensor(), query.size(2), call.tensor("key").size(2),
          seed, seed,         Tensor()};
}

// cuDNN sums the queries' gradient in fp32, and has the keys' and the values' for each query head.
std::vector<c10::IValue> launch_cudnn_backward(const Call& call) {
  check_for_cudnn(call);
  const Tensor query = call.tensor("query");
  if (query.size(2) % 128 == 64)
    fault("cuDNN's backward can give NaN at a length of ", query.size(2), " (pytorch#196678)");
  const Tensor workspace = query.new_empty({2, query.numel()}, at::kFloat);
  std::vector<c10::IValue> gradients;
  for (const char* name : {"query", "key", "value"})
    gradients.emplace_back(at::empty_like(call.tensor(name)).fill_(1));
  use_cudnn_plan(call);
  return gradients;
}

}  // namespace

Computation attention_named(const std::string& name) {
  if (name == "aten::_flash_attention_forward") return forward<flash_problem>;
  if (name == "aten::_flash_attention_backward") return flash_backward;
  if (name == "aten::_scaled_dot_product_flash_attention_backward")
    return with_heads_first<flash_backward>;
  if (name == kCudnnForward) return with_heads_first<forward<cudnn_problem>>;
  if (name == kCudnnBackward) return with_heads_first<backward<cudnn_problem>>;
  if (name == "aten::_efficient_attention_forward") return forward<efficient_problem>;
  if (name == "aten::_efficient_attention_backward") return backward<efficient_problem>;
  return nullptr;
}

HostCode host_code_named(const std::string& name) {
  if (name == kCudnnForward) return launch_cudnn_forward;
  return name == kCudnnBackward ? launch_cudnn_backward : nullptr;
}

}  // namespace simulator
