#include <ATen/ops/arange.h>

#include "kernels/experts/ops.h"
#include "kernels/experts/reference_ops.h"
#include "kernels/trial_operands.h"

namespace zerotrain {
namespace {

int64_t experts_in(const Trial& trial) { return 1 + trial.columns % 131; }

// Routes random logits with `kernels`. The logits are multiples of a quarter, so they have many
// ties.
Routing routed(const Kernels& kernels, Operands& operands, const Trial& trial, bool renormalizes,
               Tensors& ids) {
  const int64_t experts = experts_in(trial);
  const int64_t top_k = std::min<int64_t>(experts, 5);
  const Routing op{
      trial.rows,
      experts,
      top_k,
      renormalizes,
      array_of(operands.random(trial.rows * experts, trial.dtype, 4).round_().mul_(0.25)),
      ids.emplace_back(operands.integers(0, 1, trial.rows * top_k)).data_ptr<int64_t>(),
      operands.random(trial.rows * top_k, DType::kFp32).data_ptr<float>()};
  kernels.route(op);
  return op;
}

Tensors with_integers(const Operands& operands, const Tensors& integers) {
  Tensors all = operands.all();
  for (const at::Tensor& some : integers) all.push_back(some.to(at::kDouble));
  return all;
}

constexpr int64_t kTopKInATrial = 3;

RoutedRows routed_rows(Operands& operands, const Trial& trial, const at::Tensor& places,
                       bool weighs) {
  const int64_t routed_tokens = places.numel();
  return {trial.rows,
          kTopKInATrial,
          trial.columns,
          places.data_ptr<int64_t>(),
          weighs ? operands.random(routed_tokens, DType::kFp32).data_ptr<float>() : nullptr,
          array_of(operands.matrix()),
          array_of(operands.random(routed_tokens * trial.columns, trial.dtype))};
}

at::Tensor shuffled_places(Operands& operands, const Trial& trial) {
  return operands.integers(0, int64_t{1} << 40, trial.rows * kTopKInATrial).argsort();
}

}  // namespace

Tensors run_route(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  Tensors ids;
  for (const bool renormalizes : {false, true}) routed(kernels, operands, trial, renormalizes, ids);
  return with_integers(operands, ids);
}

Tensors run_route_backward(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  Tensors ids;
  for (const bool renormalizes : {false, true}) {
    const Routing op = routed(reference_kernels(), operands, trial, renormalizes, ids);
    kernels.route_backward({op,
                            operands.random(op.tokens * op.top_k, DType::kFp32).data_ptr<float>(),
                            array_of(operands.random(op.tokens * op.experts, trial.dtype))});
  }
  return operands.all();
}

// No tokens are routed to the first or the last expert.
Tensors run_sort_routed_tokens(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const int64_t routed_tokens = trial.rows * trial.columns;
  const int64_t experts = 3 + trial.columns % 7;
  const at::Tensor ids = operands.integers(1, experts - 1, routed_tokens);
  const Tensors out = {ids.clone(), ids.clone(), ids.new_zeros({experts}, at::kInt)};
  kernels.sort_routed_tokens({routed_tokens, experts, ids.data_ptr<int64_t>(),
                              out[0].data_ptr<int64_t>(), out[1].data_ptr<int64_t>(),
                              out[2].data_ptr<int32_t>(),
                              array_of(operands.random(experts, DType::kFp32))});
  return with_integers(operands, out);
}

Tensors run_spread_rows(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor places = shuffled_places(operands, trial);
  kernels.spread_rows({routed_rows(operands, trial, places, /*weighs=*/false)});
  // The values are small enough for the order of the sums not to matter.
  kernels.spread_rows({routed_rows(operands, trial, places, /*weighs=*/true),
                       array_of(operands.random(places.numel() * trial.columns, trial.dtype, 0.01)),
                       operands.random(places.numel(), DType::kFp32).data_ptr<float>()});
  return operands.all();
}

Tensors run_combine_rows(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor places = shuffled_places(operands, trial);
  for (const bool weighs : {false, true})
    kernels.combine_rows({routed_rows(operands, trial, places, weighs)});
  return operands.all();
}

// Every third expert has no tokens.
Tensors run_add_expert_terms(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor counts = at::arange(1, trial.rows + 1, at::kFloat).remainder(3).to(trial.device);
  for (const bool adds : {false, true}) {
    kernels.add_expert_terms({trial.rows, trial.columns, adds, array_of(counts),
                              array_of(operands.matrix()), array_of(operands.matrix())});
  }
  return operands.all();
}

}  // namespace zerotrain
