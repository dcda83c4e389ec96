#include "kernels/attention_choice.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>
#include <c10/core/GradMode.h>

#include <array>
#include <cmath>

#include "kernels/attention.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

// Fastest first. Flash needs 16 bits and Ampere, which is also the first to have bf16.
std::vector<RaggedAttention> kernels_of(const DeviceKind& gpu, DType dtype, int64_t head_size) {
  if (dtype == DType::kBf16 && !gpu.has_bf16) return {};
  if (dtype == DType::kFp32 || !gpu.has_bf16 || head_size > 256)
    return {RaggedAttention::kMemoryEfficient};
  return {RaggedAttention::kFlash, RaggedAttention::kMemoryEfficient};
}

// All that a kernel gives for one fixed input, on the host.
at::Tensor trial(RaggedAttention kernel, at::Device device, DType dtype, int64_t head_size) {
  constexpr int64_t kHeads = 4;
  constexpr std::array<int64_t, 3> kLengths = {70, 1, 33};
  Kernels kernels;
  std::ranges::fill(kernels.ragged_attention, kernel);
  const at::Tensor input =
      at::randn({104, kHeads + 2 + 2, head_size}, at::detail::createCPUGenerator(1))
          .to(device, scalar_type(dtype));
  Tensors results;
  for (const int64_t window : {AttentionScores().window, int64_t{5}}) {
    const AttentionScores scores{.scale = 0.8F / std::sqrt(static_cast<float>(head_size)),
                                 .window = window};
    Tensors cache;
    cached_attention(kernels, input.slice(0, 0, 70), kHeads, cache, scores);
    results.push_back(cached_attention(kernels, input.slice(0, 70, 71), kHeads, cache, scores));

    const c10::AutoGradMode with_gradients(true);
    const at::Tensor qkv = input.detach().requires_grad_();
    const at::Tensor out = causal_attention(kernels, qkv, kHeads, kLengths, scores);
    run_backward({out}, {out.detach()});
    results.insert(results.end(), {out.detach(), qkv.grad()});
  }
  for (at::Tensor& result : results) result = result.flatten().to(at::kCPU, at::kFloat);
  return at::cat(results);
}

std::optional<std::string> fault_of(RaggedAttention kernel, at::Device device, DType dtype,
                                    int64_t head_size) {
  const at::Tensor expected = trial(RaggedAttention::kNone, at::kCPU, DType::kFp32, head_size);
  try {
    if (at::allclose(trial(kernel, device, dtype, head_size), expected, 0.05, 0.1)) return {};
    return "it gives wrong answers";
  } catch (const c10::OutOfMemoryError&) {
    throw;  // which says nothing of the kernel
  } catch (const c10::Error& error) {
    const std::string message = error.what_without_backtrace();
    return message.substr(0, message.find('\n'));
  }
}

}  // namespace

RaggedAttention choose_attention(const Device& gpu, DType dtype, int64_t head_size, Log& log) {
  for (const RaggedAttention kernel : kernels_of(gpu.kind(), dtype, head_size)) {
    const std::optional<std::string> fault = fault_of(kernel, gpu.aten(), dtype, head_size);
    if (!fault) return kernel;
    log.warning(formatted(
        "attention cannot use {} in {} on this {}, so a slower equivalent runs instead: {}",
        describe_attention(kernel, {}), name_of(dtype), gpu.kind().name, *fault));
  }
  return RaggedAttention::kNone;
}

std::string describe_attention(RaggedAttention kernel, const AttentionScores& scores) {
  if (scores.cap > 0) return "plain products, since no fused kernel caps its scores";
  if (kernel == RaggedAttention::kNone) return "plain products";
  if (kernel == RaggedAttention::kFlash) return "the flash kernel";
  return scores.window == AttentionScores().window
             ? "the memory-efficient kernel"
             : "the memory-efficient kernel, and plain products past the sliding window";
}

}  // namespace zerotrain
