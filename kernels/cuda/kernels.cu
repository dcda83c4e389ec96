// The translation unit of all CUDA kernels but the grouped matmul.
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/gated_norm.cuh"
#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/loss.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/optimizer.cuh"
#include "kernels/cuda/paged_attention.cuh"
#include "kernels/cuda/recurrence.cuh"
#include "kernels/cuda/recurrent.cuh"
#include "kernels/cuda/recurrent_step.cuh"
#include "kernels/cuda/routing.cuh"
#include "kernels/cuda/sampling.cuh"
#include "kernels/cuda/tables.cuh"

namespace zerotrain {

Kernels cuda_kernels() {
  Kernels kernels;
  kernels.optimizer_update = cuda::optimizer_update;
  kernels.accumulate = cuda::accumulate;
  kernels.drop_elements = cuda::drop_elements;
  kernels.sum_squares = cuda::sum_squares;
  kernels.log_sum_exp = cuda::log_sum_exp;
  kernels.softmax_gradient = cuda::softmax_gradient;
  kernels.divergence = cuda::divergence;
  kernels.norm_forward = cuda::norm_forward;
  kernels.norm_backward = cuda::norm_backward;
  kernels.add_rows = cuda::add_rows;
  kernels.heads_forward = cuda::heads_forward;
  kernels.heads_backward = cuda::heads_backward;
  kernels.activation_forward = cuda::activation_forward;
  kernels.activation_backward = cuda::activation_backward;
  kernels.embedding_backward = cuda::embedding_backward;
  kernels.expand_nf4 = cuda::expand_nf4;
  kernels.quantize_rows = cuda::quantize_rows;
  kernels.norm_to_fp8 = cuda::norm_to_fp8;
  kernels.activation_to_fp8 = cuda::activation_to_fp8;
  kernels.activation_backward_to_fp8 = cuda::activation_backward_to_fp8;
  kernels.transpose_fp8 = cuda::transpose_fp8;
  kernels.attention_weights = cuda::attention_weights;
  kernels.attention_weights_backward = cuda::attention_weights_backward;
  kernels.route = cuda::route;
  kernels.route_backward = cuda::route_backward;
  kernels.sort_routed_tokens = cuda::sort_routed_tokens;
  kernels.find_ranks = cuda::find_ranks;
  kernels.spread_rows = cuda::spread_rows;
  kernels.activate_routed = cuda::activate_routed;
  kernels.activate_routed_backward = cuda::activate_routed_backward;
  kernels.combine_rows = cuda::combine_rows;
  kernels.add_expert_terms = cuda::add_expert_terms;
  kernels.convolve = cuda::convolve;
  kernels.convolve_backward = cuda::convolve_backward;
  kernels.gated_norm = cuda::gated_norm;
  kernels.gated_norm_backward = cuda::gated_norm_backward;
  if (cuda::has_bf16_tensor_cores()) {
    kernels.delta_rule = cuda::delta_rule;
    kernels.delta_rule_backward = cuda::delta_rule_backward;
    kernels.mamba_scan = cuda::mamba_scan;
    kernels.mamba_scan_backward = cuda::mamba_scan_backward;
  }
  kernels.invert_triangles = cuda::invert_triangles;
  kernels.paged_attention = cuda::paged_attention;
  kernels.recurrent_step = cuda::recurrent_step;
  kernels.sample_tokens = cuda::sample_tokens;
  return kernels;
}

}  // namespace zerotrain
