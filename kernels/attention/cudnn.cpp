#include "kernels/attention/cudnn.h"

#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>

#include "kernels/autograd.h"

namespace zerotrain {

// The output and the gradients are laid out like the queries, token by token, so nothing is copied.
at::Tensor cudnn_attention(const Heads& heads, int64_t count, float scale) {
  Tensors in = heads.parts;
  for (at::Tensor& part : in) part = part.unflatten(0, {count, -1}).transpose(1, 2);
  const at::Tensor out = std::get<0>(at::_scaled_dot_product_cudnn_attention(
      in[0], in[1], in[2], /*attn_bias=*/{}, /*compute_log_sumexp=*/wants_gradient(in[0]),
      /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, scale));
  return out.transpose(1, 2).flatten(0, 1).flatten(1);
}

}  // namespace zerotrain
