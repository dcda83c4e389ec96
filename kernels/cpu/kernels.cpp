// This file is compiled once for each instruction set, with ZEROTRAIN_ISA naming it.
#include "kernels/cpu/attention.h"
#include "kernels/cpu/decoding.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/experts.h"
#include "kernels/cpu/gated_norm.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/heads.h"
#include "kernels/cpu/loss.h"
#include "kernels/cpu/norm.h"
#include "kernels/cpu/optimizer.h"
#include "kernels/cpu/recurrence.h"
#include "kernels/cpu/recurrent.h"
#include "kernels/cpu/reduction.h"
#include "kernels/cpu/tables.h"
#include "kernels/cpu/variants.h"

#define ZEROTRAIN_QUOTE(name) #name
#define ZEROTRAIN_NAME_OF(isa) ZEROTRAIN_QUOTE(isa)

namespace zerotrain::ZEROTRAIN_ISA {

CpuKernels kernels() {
  return {.instruction_set = ZEROTRAIN_NAME_OF(ZEROTRAIN_ISA),
          .fused = {.optimizer_update = optimizer_update,
                    .accumulate = accumulate,
                    .drop_elements = drop_elements,
                    .sum_squares = sum_squares,
                    .log_sum_exp = log_sum_exp,
                    .softmax_gradient = softmax_gradient,
                    .divergence = divergence,
                    .norm_forward = norm_forward,
                    .norm_backward = norm_backward,
                    .add_rows = add_rows,
                    .heads_forward = heads_forward,
                    .heads_backward = heads_backward,
                    .activation_forward = activation_forward,
                    .activation_backward = activation_backward,
                    .embedding_backward = embedding_backward,
                    .expand_nf4 = expand_nf4,
                    .route = route,
                    .route_backward = route_backward,
                    .sort_routed_tokens = sort_routed_tokens,
                    .find_ranks = find_ranks,
                    .spread_rows = spread_rows,
                    .activate_routed = activate_routed,
                    .activate_routed_backward = activate_routed_backward,
                    .combine_rows = combine_rows,
                    .add_expert_terms = add_expert_terms,
                    .convolve = convolve,
                    .convolve_backward = convolve_backward,
                    .gated_norm = gated_norm,
                    .gated_norm_backward = gated_norm_backward,
                    .delta_rule = delta_rule,
                    .delta_rule_backward = delta_rule_backward,
                    .mamba_scan = mamba_scan,
                    .mamba_scan_backward = mamba_scan_backward,
                    .invert_triangles = invert_triangles,
                    .attention_forward = attention_forward,
                    .attention_backward = attention_backward,
                    .paged_attention = paged_attention,
                    .recurrent_step = recurrent_step,
                    .sample_tokens = sample_tokens},
          .ordered_sum = ordered_sum,
          .matmul = matmul};
}

}  // namespace zerotrain::ZEROTRAIN_ISA
