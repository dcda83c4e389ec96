#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include <array>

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

at::Tensor shuffled(Operands& operands, int64_t count) {
  return operands.integers(0, int64_t{1} << 40, count).argsort();
}

// A third of the routed tokens have no row.
at::Tensor random_places(Operands& operands, const Trial& trial) {
  return (shuffled(operands, trial.rows * kTopKInATrial) - trial.rows).clamp_min(kElsewhere);
}

RoutedRows routed_rows(Operands& operands, const Trial& trial, const at::Tensor& places) {
  const int64_t rows = places.numel() - trial.rows;
  return {trial.rows,
          kTopKInATrial,
          rows,
          trial.columns,
          places.data_ptr<int64_t>(),
          array_of(operands.matrix()),
          array_of(operands.random(rows * trial.columns, trial.dtype))};
}

Array gates_and_ups(Operands& operands, const Trial& trial) {
  return array_of(operands.random(2 * trial.rows * trial.columns, trial.dtype, 2));
}

// The output's gradient is small enough for the order of a row's sum not to matter.
ActivateRouted routed_activation(Operands& operands, const Trial& trial, Activation function,
                                 const at::Tensor& order) {
  return {{trial.rows, trial.columns, function, function != Activation::kSquaredRelu,
           gates_and_ups(operands, trial), array_of(operands.matrix(0.005))},
          trial.rows,
          order.data_ptr<int64_t>(),
          operands.random(trial.rows, DType::kFp32, 0.5).data_ptr<float>()};
}

constexpr std::array kExpertActivations = {Activation::kSilu, Activation::kGeluTanh,
                                           Activation::kClamped, Activation::kSquaredRelu};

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

// No tokens are routed to the last of the sorted experts, and some go to others on both sides.
Tensors run_sort_routed_tokens(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const int64_t routed_tokens = trial.rows * trial.columns;
  const int64_t experts = 3 + trial.columns % 7;
  const at::Tensor ids = operands.integers(0, experts + 1, routed_tokens);
  ids.masked_fill_(ids.eq(experts), experts + 1);
  const auto rows = ids.ge(1).logical_and(ids.le(experts)).sum().item<int64_t>();
  const Tensors out = {ids.clone(), ids.clone(), ids.new_zeros({experts}, at::kInt)};
  const at::Tensor scratch = ids.new_empty({kSortSegments, experts}, at::kInt);
  kernels.sort_routed_tokens(
      {routed_tokens, rows, /*first_expert=*/1, experts, ids.data_ptr<int64_t>(),
       out[0].data_ptr<int64_t>(), out[1].data_ptr<int64_t>(), out[2].data_ptr<int32_t>(),
       array_of(operands.random(experts, DType::kFp32)), scratch.data_ptr<int32_t>()});
  return with_integers(operands, out);
}

Tensors run_find_ranks(const Kernels& kernels, const Trial& trial) {
  constexpr int64_t kSegments = 5;
  Operands operands(trial);
  const int64_t ranks = 2 + trial.columns % 3;
  const int64_t experts = ranks + experts_in(trial);
  const at::Tensor ids = operands.integers(0, experts, trial.rows * kTopKInATrial);
  const at::Tensor destinations = ids.new_zeros({trial.rows, ranks});
  kernels.find_ranks({trial.rows, kTopKInATrial, experts, ranks, kSegments, ids.data_ptr<int64_t>(),
                      destinations.data_ptr<int64_t>(),
                      array_of(operands.random(kSegments * ranks * 2, DType::kFp32))});
  return with_integers(operands, {destinations});
}

Tensors run_spread_rows(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor places = random_places(operands, trial);
  kernels.spread_rows({routed_rows(operands, trial, places)});
  return operands.all();
}

Tensors run_activate_routed(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor order = shuffled(operands, trial.rows);
  for (const Activation function : kExpertActivations)
    kernels.activate_routed(routed_activation(operands, trial, function, order));
  return operands.all();
}

Tensors run_activate_routed_backward(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor order = shuffled(operands, trial.rows);
  for (const Activation function : kExpertActivations) {
    kernels.activate_routed_backward({routed_activation(operands, trial, function, order),
                                      gates_and_ups(operands, trial),
                                      operands.random(trial.rows, DType::kFp32).data_ptr<float>()});
  }
  return operands.all();
}

Tensors run_combine_rows(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor places = random_places(operands, trial);
  for (const bool adds : {false, true})
    kernels.combine_rows({routed_rows(operands, trial, places), adds});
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

constexpr auto kExpertChecks = std::to_array<KernelCheck>({
    {"route", run_route, use_reference<&Kernels::route>},
    {"route_backward", run_route_backward, use_reference<&Kernels::route_backward>},
    {"sort_routed_tokens", run_sort_routed_tokens, use_reference<&Kernels::sort_routed_tokens>},
    {"find_ranks", run_find_ranks, use_reference<&Kernels::find_ranks>},
    {"spread_rows", run_spread_rows, use_reference<&Kernels::spread_rows>, kSpecialized},
    {"activate_routed", run_activate_routed, use_reference<&Kernels::activate_routed>,
     kSpecialized},
    {"activate_routed_backward", run_activate_routed_backward,
     use_reference<&Kernels::activate_routed_backward>, kSpecialized},
    {"combine_rows", run_combine_rows, use_reference<&Kernels::combine_rows>, kSpecialized},
    {"add_expert_terms", run_add_expert_terms, use_reference<&Kernels::add_expert_terms>},
});

}  // namespace

std::span<const KernelCheck> expert_kernel_checks() { return kExpertChecks; }

}  // namespace zerotrain
