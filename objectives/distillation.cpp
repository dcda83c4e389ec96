#include "objectives/distillation.h"

#include <ATen/ops/arange.h>

#include "models/forward_context.h"
#include "models/language_blocks.h"

namespace zerotrain {

Teacher::Teacher(EngineCore& engine, int64_t shared_vocabulary)
    : engine_(engine),
      head_(engine.hold({std::ssize(engine.model()) - 1, std::ssize(engine.model())}, INT64_MAX)),
      shared_vocabulary_(shared_vocabulary) {}

Pass Teacher::with_hidden_states(const Pass& pass) {
  Pass own;
  for (const Batch& tile : pass) {
    TokenBatch batch = TokenBatch::from(tile);
    batch.skips_head = true;
    // A student may sample one of its padding rows.
    batch.ids = batch.ids.clamp_max(shared_vocabulary_ - 1);
    own.push_back(batch.as_batch());
  }
  const std::vector<Tensors> hidden = engine_.infer(own);
  Pass completed;
  for (size_t tile = 0; tile < pass.size(); ++tile) {
    TokenBatch batch = TokenBatch::from(pass[tile]);
    batch.objective_inputs = hidden[tile];
    completed.push_back(batch.as_batch());
  }
  return completed;
}

at::Tensor Teacher::logits_of(const at::Tensor& hidden, double temperature) {
  TokenBatch batch;
  batch.ids = batch.target_rows = at::arange(hidden.size(0), hidden.options().dtype(at::kLong));
  batch.temperature = temperature;
  return engine_
      .infer(head_, batch.as_batch(), CachedPass(), Residual{.hidden = hidden}.as_outputs())
      .front();
}

Batch Distillation::batch_of(std::span<const int64_t> /*samples*/,
                             std::span<const Sequence> sequences) const {
  TokenBatch batch = TokenBatch::of(sequences);
  batch.temperature = options_.temperature;
  batch.chunk_loss = [this](const LogitChunk& chunk, const ForwardContext& context) {
    if (!context.has_backward) accumulate(context, kArgmaxAccumulator, count_argmax(chunk));
    const at::Tensor hidden = chunk.rows_of(context.batch.objective_inputs.front());
    return divergence_from(context.kernels, chunk, teacher_.logits_of(hidden, options_.temperature),
                           teacher_.shared_vocabulary(), options_.reverse_divergence);
  };
  return batch.as_batch();
}

}  // namespace zerotrain
