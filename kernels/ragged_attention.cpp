#include "kernels/ragged_attention.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>

#include <array>

#include "kernels/attention.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

constexpr int64_t kCausalFromTopLeft = 1;

// The output and the input's gradient for one fixed input, on the host.
at::Tensor trial(RaggedAttention kernel, at::Device device, DType dtype) {
  const c10::AutoGradMode with_gradients(true);
  constexpr std::array<int64_t, 3> kLengths = {70, 1, 33};
  Kernels kernels;
  std::ranges::fill(kernels.ragged_attention, kernel);
  const at::Tensor qkv = at::randn({104, 4 + 2 + 2, 64}, at::detail::createCPUGenerator(1))
                             .to(device, scalar_type(dtype))
                             .requires_grad_();
  const at::Tensor out =
      at::cat({causal_attention(kernels, qkv, 4, kLengths, {0.1F}),
               causal_attention(kernels, qkv, 4, kLengths, {.scale = 0.1F, .window = 5})},
              1);
  run_backward({out}, {out.detach()});
  return at::cat({out.detach(), qkv.grad().flatten(1)}, 1).to(at::kCPU, at::kFloat);
}

}  // namespace

RaggedAttention working_ragged_attention(at::Device device, DType dtype) {
  const at::Tensor expected = trial(RaggedAttention::kNone, at::kCPU, DType::kFp32);
  for (const RaggedAttention kernel :
       {RaggedAttention::kFlash, RaggedAttention::kMemoryEfficient}) {
    try {
      if (at::allclose(trial(kernel, device, dtype), expected, 0.05, 0.1)) return kernel;
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it refuses this GPU or type
    }
  }
  return RaggedAttention::kNone;
}

bool can_compute(RaggedAttention kernel, int64_t head_size, int64_t longest,
                 const AttentionScores& scores) {
  if (kernel == RaggedAttention::kNone || head_size % 8 != 0 || scores.cap > 0) return false;
  // The memory-efficient kernel's backward is not told of a window.
  if (kernel == RaggedAttention::kMemoryEfficient) return longest <= scores.window;
  // Some cards have no flash backward for the sizes between these.
  return head_size <= 192 || head_size == 256;
}

at::Tensor ragged_attention(RaggedAttention kernel, Tensors qkv, std::span<const int64_t> lengths,
                            const AttentionScores& scores) {
  std::vector<int32_t> offsets = {0};
  for (const int64_t length : lengths)
    offsets.push_back(offsets.back() + static_cast<int32_t>(length));
  const at::Tensor starts = at::tensor(at::ArrayRef<int32_t>(offsets))
                                .to(qkv[0].device(), at::kInt, /*non_blocking=*/true);
  const int64_t longest = std::ranges::max(lengths);
  if (kernel == RaggedAttention::kFlash) {
    const auto keys_before =
        longest > scores.window ? std::optional(scores.window - 1) : std::nullopt;
    return std::get<0>(
               at::_flash_attention_forward(qkv[0], qkv[1], qkv[2], starts, starts, longest,
                                            longest, /*dropout_p=*/0, /*is_causal=*/true,
                                            /*return_debug_mask=*/false, scores.scale, keys_before,
                                            keys_before ? std::optional<int64_t>(0) : std::nullopt))
        .flatten(1);
  }
  const int64_t heads = qkv[0].size(1);
  for (at::Tensor& part : qkv) {  // this one cannot share heads
    if (part.size(1) != heads) part = part.repeat_interleave(heads / part.size(1), 1);
    part = part.unsqueeze(0);
  }
  return std::get<0>(at::_efficient_attention_forward(
                         qkv[0], qkv[1], qkv[2], /*bias=*/{}, starts, starts, longest, longest,
                         /*dropout_p=*/0, kCausalFromTopLeft, wants_gradient(qkv[0]), scores.scale))
      .squeeze(0)
      .flatten(1);
}

}  // namespace zerotrain
