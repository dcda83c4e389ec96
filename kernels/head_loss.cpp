#include "kernels/head_loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros.h>

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/linear.h"

namespace zerotrain {

ChunkLoss cross_entropy(const Kernels& kernels, const GatherParts& gather_parts) {
  return [=](const at::Tensor& logits, const at::Tensor& targets,
             std::optional<double> gradient_scale) {
    const at::Tensor both = at::empty({2, logits.size(0)}, logits.options().dtype(at::kFloat));
    at::Tensor log_sums = both[0];
    at::Tensor target_logits = both[1];
    kernels.log_sum_exp({.rows = logits.size(0),
                         .columns = logits.size(1),
                         .logits = array_of(logits),
                         .targets = targets.data_ptr<int64_t>(),
                         .log_sums = log_sums.data_ptr<float>(),
                         .target_logits = target_logits.data_ptr<float>()});
    if (gather_parts) {
      const at::Tensor parts = gather_parts(both);
      log_sums = parts.select(1, 0).logsumexp(0);
      target_logits = parts.select(1, 1).sum(0);
    }
    if (gradient_scale) {
      kernels.softmax_gradient({.rows = logits.size(0),
                                .columns = logits.size(1),
                                .logits = array_of(logits),
                                .targets = targets.data_ptr<int64_t>(),
                                .log_sums = log_sums.data_ptr<float>(),
                                .scale = static_cast<float>(*gradient_scale)});
    }
    return (log_sums - target_logits).sum();
  };
}

ChunkLoss with_capped_logits(const ChunkLoss& loss, double cap) {
  return [=](at::Tensor logits, const at::Tensor& targets, std::optional<double> gradient_scale) {
    const at::Tensor tanh = logits.div(cap).tanh_();
    at::Tensor total = loss(logits.copy_(tanh).mul_(cap), targets, gradient_scale);
    if (gradient_scale) at::tanh_backward_out(logits, logits, tanh);
    return total;
  };
}

int64_t head_chunk_rows(int64_t vocabulary) {
  return std::max<int64_t>(512, (int64_t{1} << 24) / vocabulary);
}

at::Tensor head_loss(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& bias,
                     const at::Tensor& targets, const ChunkLoss& loss, double gradient_scale,
                     int64_t chunk_rows) {
  const at::Tensor weight_sink = gradient_sink(weight);
  const at::Tensor bias_sink = gradient_sink(bias);
  const at::Tensor d_hidden = wants_gradient(hidden) ? at::empty_like(hidden) : at::Tensor();
  const bool training = weight_sink.defined() || bias_sink.defined() || d_hidden.defined();
  return record({hidden, weight, bias}, [&]() -> Recorded {
    const at::Tensor total = at::zeros({}, hidden.options().dtype(at::kFloat));
    for (int64_t first = 0; first < hidden.size(0); first += chunk_rows) {
      const auto chunk = [&](const at::Tensor& all) {
        return all.slice(0, first, first + chunk_rows);
      };
      const at::Tensor logits = product(chunk(hidden), weight.t(), bias);
      total.add_(
          loss(logits, chunk(targets), training ? std::optional(gradient_scale) : std::nullopt));
      if (d_hidden.defined()) chunk(d_hidden).copy_(product(logits, weight));
      if (weight_sink.defined()) add_product(weight_sink, logits.t(), chunk(hidden));
      if (bias_sink.defined()) bias_sink.add_(logits.sum(0, /*keepdim=*/false, at::kFloat));
    }
    return {{total}, [d_hidden](const Tensors& /*seed*/) -> Tensors { return {d_hidden}; }};
  })[0];
}

}  // namespace zerotrain
