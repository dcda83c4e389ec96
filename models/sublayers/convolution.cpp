#include "models/sublayers/convolution.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

namespace zerotrain {
namespace {

// `x` continues several sequences by equally many tokens. Their `last_inputs` are brought up to
// date.
at::Tensor convolved_after(const at::Tensor& last_inputs, const at::Tensor& x,
                           const Filters& filters, const ForwardContext& context) {
  const int64_t count = last_inputs.size(0);
  const at::Tensor all = at::cat({last_inputs, x.unflatten(0, {count, -1})}, 1);
  last_inputs.copy_(all.slice(1, x.size(0) / count));
  const at::Tensor positions = at::arange(count * all.size(1), context.tile.positions.options());
  return convolve_within_sequences(context.kernels, all.flatten(0, 1), filters, positions)
      .view_as(all)
      .slice(1, last_inputs.size(1))
      .flatten(0, 1);
}

// Each chunk of a prompt goes on its own, and the single tokens go together.
at::Tensor convolved_from_cache(const at::Tensor& cached, const at::Tensor& x,
                                const Filters& filters, const ForwardContext& context) {
  const CachedPass& pass = *context.cached;
  const std::vector<int64_t>& starts = pass.sequences.query_offsets;
  Tensors parts;
  for (size_t i = 0; i < pass.prefill_slots.size(); ++i) {
    parts.push_back(convolved_after(cached.narrow(0, pass.prefill_slots[i], 1),
                                    x.slice(0, starts[i], starts[i + 1]), filters, context));
  }
  if (const at::Tensor& slots = pass.decode_slots; slots.size(0) > 0) {
    const at::Tensor last_inputs = cached.index_select(0, slots);
    parts.push_back(convolved_after(last_inputs, x.slice(0, -slots.size(0)), filters, context));
    cached.index_copy_(0, slots, last_inputs);
  }
  return parts.size() == 1 ? parts[0] : at::cat(parts);
}

}  // namespace

Convolution::Convolution(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec)
    : kernel_size_(spec.kernel_size), activation_(spec.activation) {
  for (const Range channels : spec.channels) channels_ += channels.size();
  weight_ = parameters.add(rows_of_tensor(
      blueprint, spec.module + ".weight", {spec.module_channels, 1, kernel_size_}, spec.channels,
      spec.replication, {.deviation = blueprint.architecture.initial_deviation}));
  if (!spec.bias) return;
  Parameter bias = rows_of_tensor(blueprint, spec.module + ".bias", {spec.module_channels},
                                  spec.channels, spec.replication, {});
  bias.bias_or_norm = true;
  bias_ = parameters.add(std::move(bias));
}

at::Tensor Convolution::operator()(const Tensors& weights, const at::Tensor& x,
                                   const OwnRows& own_rows, std::span<const at::Tensor> cache,
                                   const ForwardContext& context) const {
  const Filters filters{own_rows(weight_.in(weights).squeeze(1)),
                        bias_ ? own_rows(bias_.in(weights)) : at::Tensor(), activation_};
  if (context.cached != nullptr) return convolved_from_cache(cache[0], x, filters, context);
  return convolve_within_sequences(context.kernels, x, filters, context.tile.positions);
}

}  // namespace zerotrain
