// Preloaded before LibTorch, it breaks rank 1's attention, or slows every rank's, in the way that
// BROKEN_FLASH or BROKEN_CUDNN names.
#include <ATen/core/Tensor.h>
#include <ATen/ops/_flash_attention_backward_ops.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward_ops.h>

#include <thread>

namespace {

bool is(const char* variable, const std::string& value) {
  const char* set = std::getenv(variable);
  return set != nullptr && set == value;
}

void pause_if(const char* kernel) {
  if (is("BROKEN_CUDNN", std::string("slow ") + kernel))
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
}

}  // namespace

namespace at::_ops {

::std::tuple<Tensor, Tensor, Tensor> _flash_attention_backward::call(
    const Tensor& grad_out, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& out, const Tensor& logsumexp, const Tensor& cum_seq_q, const Tensor& cum_seq_k,
    SymInt max_q, SymInt max_k, double dropout_p, bool is_causal, const Tensor& rng_state,
    const Tensor& unused, ::std::optional<double> scale, ::std::optional<SymInt> window_size_left,
    ::std::optional<SymInt> window_size_right) {
  pause_if("flash");
  if (is("RANK", "1") && ::std::getenv("BROKEN_FLASH") != nullptr) {
    TORCH_CHECK(!is("BROKEN_FLASH", "refuses"), "CUDA error: no kernel image is available");
    TORCH_CHECK_WITH(OutOfMemoryError, !is("BROKEN_FLASH", "runs out"), "CUDA out of memory");
    return {query, key, value};
  }
  return redispatch(DispatchKeySet(DispatchKey::CUDA), grad_out, query, key, value, out, logsumexp,
                    cum_seq_q, cum_seq_k, ::std::move(max_q), ::std::move(max_k), dropout_p,
                    is_causal, rng_state, unused, scale, ::std::move(window_size_left),
                    ::std::move(window_size_right));
}

::std::tuple<Tensor, Tensor, Tensor> _scaled_dot_product_cudnn_attention_backward::call(
    const Tensor& grad_out, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& out, const Tensor& logsumexp, const Tensor& philox_seed,
    const Tensor& philox_offset, const Tensor& attn_bias, const Tensor& cum_seq_q,
    const Tensor& cum_seq_k, SymInt max_q, SymInt max_k, double dropout_p, bool is_causal,
    ::std::optional<double> scale) {
  pause_if("cudnn");
  TORCH_CHECK(!is("RANK", "1") || !is("BROKEN_CUDNN", "refuses " + ::std::to_string(query.size(2))),
              "cuDNN has no plan");
  if (is("RANK", "1") && is("BROKEN_CUDNN", "is wrong")) return {query, key, value};
  return redispatch(DispatchKeySet(DispatchKey::CUDA), grad_out, query, key, value, out, logsumexp,
                    philox_seed, philox_offset, attn_bias, cum_seq_q, cum_seq_k, ::std::move(max_q),
                    ::std::move(max_k), dropout_p, is_causal, scale);
}

}  // namespace at::_ops
