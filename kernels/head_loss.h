// A language model's head and its loss as one operation, so that whole logits never exist.
#pragma once

#include <functional>

#include "device/aten.h"
#include "kernels/ops.h"

namespace zerotrain {

// Takes the logits [rows, vocabulary] of some target tokens, and returns the sum of their losses as
// an fp32 scalar. Given a `gradient_scale`, it also overwrites the logits with that multiple of the
// sum's gradient. The logits may end in columns of padding, at minus infinity.
using ChunkLoss = std::function<at::Tensor(const at::Tensor& logits, const at::Tensor& targets,
                                           std::optional<double> gradient_scale)>;

// When ranks hold different parts of the vocabulary: takes a tensor from each and stacks them.
using GatherParts = std::function<at::Tensor(const at::Tensor&)>;

ChunkLoss cross_entropy(const Kernels& kernels, const GatherParts& gather_parts = nullptr);

// In how many rows the target has the greatest logit, or the first of the greatest.
at::Tensor count_argmax(const at::Tensor& logits, const at::Tensor& targets,
                        const GatherParts& gather_parts);

// Unless some are chosen: enough rows for an efficient GEMM, and otherwise about 16M logits.
int64_t head_chunk_rows(int64_t vocabulary, int64_t chosen = 0);

// Whether the weight's gradient needs a second tensor of its size, to lose nothing over the chunks.
bool head_gradient_is_carried(int64_t tokens, int64_t chunk_rows, int64_t element_bytes);

struct Head {
  at::Tensor weight;  // [vocabulary, width]
  at::Tensor bias;    // may be undefined, and so may the next two
  // Some rows of a frozen weight, and what stands in for them.
  at::Tensor replaced_ids;
  at::Tensor replacements;
  double cap = 0;  // if positive, the logits become cap * tanh(logits / cap)
};

// The logits of `hidden` [tokens, width], all at once and in fp32.
at::Tensor head_logits(const Kernels& kernels, const at::Tensor& hidden, Head head);

// Their summed loss. Each chunk's gradients are computed while its logits are at hand, so backward
// must be seeded with exactly `gradient_scale`, and the sinks must be open during this call.
at::Tensor head_loss(const Kernels& kernels, const at::Tensor& hidden, const Head& head,
                     const at::Tensor& targets, const ChunkLoss& loss, double gradient_scale,
                     int64_t chunk_rows);

// In fp32, and differentiable like any operation: backward makes each chunk's logits again.
at::Tensor target_log_probabilities(const Kernels& kernels, const at::Tensor& hidden,
                                    const Head& head, const at::Tensor& targets,
                                    const GatherParts& gather_parts, int64_t chunk_rows);

}  // namespace zerotrain
