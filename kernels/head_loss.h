// A language model's head and its loss as one operation, so that the logits of all tokens never
// exist at once.
#pragma once

#include "kernels/chunk_losses.h"

namespace zerotrain {

// The rows in a chunk of logits: `chosen` if that is positive, and otherwise about 16M logits'
// worth, but enough for an efficient GEMM.
int64_t head_chunk_rows(int64_t vocabulary, int64_t chosen = 0);

// Whether the weight's gradient needs compensated summation, with a second tensor of its size, so
// that 16-bit rounding loses nothing over the chunks.
bool head_gradient_is_compensated(int64_t tokens, int64_t chunk_rows, int64_t element_bytes);

struct Head {
  at::Tensor weight;  // [vocabulary, hidden_size]
  at::Tensor bias;    // may be undefined
  // The ids of some rows of a frozen weight, and the rows that replace them. Both may be undefined.
  at::Tensor replaced_ids;
  at::Tensor replacements;
  double softcap = 0;        // if positive, logits become softcap * tanh(logits / softcap)
  double temperature = 1;    // which then divides them
  int64_t first_id = 0;      // the token of the weight's first row
  GatherParts gather_parts;  // null if the weight has the whole vocabulary
};

// The logits of `hidden` [tokens, hidden_size], all at once and in fp32.
at::Tensor head_logits(const Kernels& kernels, const at::Tensor& hidden, Head head);

// The summed loss of the tokens in `hidden`. `targets` are rows of the weight. Each chunk's
// gradients are computed while its logits are at hand, so backward must be seeded with exactly
// `gradient_scale`, and the weights' gradient buffers must be in place during this call.
at::Tensor head_loss(const Kernels& kernels, const at::Tensor& hidden, const Head& head,
                     const at::Tensor& targets, const ChunkLoss& loss, double gradient_scale,
                     int64_t chunk_rows);

// Each target's log-probability, in fp32. It is differentiable like any operation: backward
// computes each chunk's logits again.
at::Tensor target_log_probabilities(const Kernels& kernels, const at::Tensor& hidden,
                                    const Head& head, const at::Tensor& targets,
                                    int64_t chunk_rows);

}  // namespace zerotrain
