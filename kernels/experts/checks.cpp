#include "kernels/experts/ops.h"
#include "kernels/experts/reference_ops.h"
#include "kernels/trial_operands.h"

namespace zerotrain {
namespace {

int64_t experts_in(const Trial& trial) { return 1 + trial.columns % 131; }

// It runs `kernels`. Logits in steps of a quarter have many ties.
Routing routed(const Kernels& kernels, Operands& operands, const Trial& trial, bool renormalizes,
               Tensors& ids) {
  const int64_t experts = experts_in(trial);
  const int64_t chosen = std::min<int64_t>(experts, 5);
  const Routing op{
      trial.rows,
      experts,
      chosen,
      renormalizes,
      array_of(operands.random(trial.rows * experts, trial.dtype, 4).round_().mul_(0.25)),
      ids.emplace_back(operands.integers(0, 1, trial.rows * chosen)).data_ptr<int64_t>(),
      operands.random(trial.rows * chosen, DType::kFp32).data_ptr<float>()};
  kernels.route(op);
  return op;
}

Tensors with_integers(const Operands& operands, const Tensors& integers) {
  Tensors all = operands.all();
  for (const at::Tensor& some : integers) all.push_back(some.to(at::kDouble));
  return all;
}

constexpr int64_t kChosenInATrial = 3;

RoutedRows routed_rows(Operands& operands, const Trial& trial, const at::Tensor& places,
                       bool weighs) {
  const int64_t choices = places.numel();
  return {trial.rows,
          kChosenInATrial,
          trial.columns,
          places.data_ptr<int64_t>(),
          weighs ? operands.random(choices, DType::kFp32).data_ptr<float>() : nullptr,
          array_of(operands.matrix()),
          array_of(operands.random(choices * trial.columns, trial.dtype))};
}

at::Tensor shuffled_places(Operands& operands, const Trial& trial) {
  return operands.integers(0, int64_t{1} << 40, trial.rows * kChosenInATrial).argsort();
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
                            operands.random(op.tokens * op.chosen, DType::kFp32).data_ptr<float>(),
                            array_of(operands.random(op.tokens * op.experts, trial.dtype))});
  }
  return operands.all();
}

// The first and the last expert have no choices.
Tensors run_sort_choices(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const int64_t choices = trial.rows * trial.columns;
  const int64_t experts = 3 + trial.columns % 7;
  const at::Tensor ids = operands.integers(1, experts - 1, choices);
  const Tensors out = {ids.clone(), ids.clone(), ids.new_zeros({experts}, at::kInt)};
  kernels.sort_routed_tokens({choices, experts, ids.data_ptr<int64_t>(), out[0].data_ptr<int64_t>(),
                              out[1].data_ptr<int64_t>(), out[2].data_ptr<int32_t>(),
                              array_of(operands.random(experts, DType::kFp32))});
  return with_integers(operands, out);
}

Tensors run_spread_rows(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor places = shuffled_places(operands, trial);
  kernels.spread_rows({routed_rows(operands, trial, places, /*weighs=*/false)});
  // Small enough for the order of the sums not to matter.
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

}  // namespace zerotrain
