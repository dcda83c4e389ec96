#include "kernels/attention/choice.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>
#include <c10/core/GradMode.h>

#include <array>
#include <cmath>

#include "device/timeline.h"
#include "kernels/attention/attention.h"
#include "kernels/attention/cudnn.h"
#include "kernels/attention/ragged.h"
#include "kernels/autograd.h"
#include "kernels/self_check.h"

namespace zerotrain {
namespace {

// With dropout, flash's backward needs 144 KiB of shared memory for heads past 192. Capabilities
// 8.6, 8.9 and 12.x have 99.
int64_t widest_flash_head(const DeviceKind& gpu, bool drops) {
  return drops && gpu.shared_memory_bytes < int64_t{144} << 10 ? 192 : kWidestFlashHead;
}

// The candidate kernels, fastest first. Flash needs 16 bits and Ampere, which is also the first GPU
// generation to have bf16.
std::vector<RaggedAttention> kernels_of(const DeviceKind& gpu, DType dtype, int64_t head_size,
                                        bool drops) {
  if (dtype == DType::kBf16 && !gpu.has_bf16) return {};
  if (dtype == DType::kFp32 || !gpu.has_bf16 || head_size > widest_flash_head(gpu, drops))
    return {RaggedAttention::kMemoryEfficient};
  return {RaggedAttention::kFlash, RaggedAttention::kMemoryEfficient};
}

constexpr int64_t kHeads = 4;
constexpr std::array<int64_t, 3> kLengths = {70, 1, 33};

at::Tensor trial_input(at::Device device, DType dtype, int64_t head_size) {
  return at::randn({104, kHeads + 2 + 2, head_size}, at::detail::createCPUGenerator(1))
      .to(device, scalar_type(dtype));
}

AttentionScores trial_scores(int64_t head_size, int64_t window = AttentionScores().window) {
  return {.scale = 0.8F / std::sqrt(static_cast<float>(head_size)), .window = window};
}

// A kernel's outputs and gradients for one fixed input, copied to the host.
at::Tensor trial(RaggedAttention kernel, at::Device device, DType dtype, int64_t head_size) {
  Kernels kernels = reference_kernels();
  kernels.wide_attention = kernel;
  std::ranges::fill(kernels.ragged_attention, kernel);
  const at::Tensor input = trial_input(device, dtype, head_size);
  Tensors results;
  SequenceLayout shared;
  for (const int64_t length : kLengths) shared.add_after({0, 9 * shared.count()}, length);
  for (const SequenceLayout& sequences : {SequenceLayout::of(kLengths), shared}) {
    for (const AttentionScores& scores : {trial_scores(head_size), trial_scores(head_size, 5)}) {
      const c10::AutoGradMode with_gradients(true);
      const at::Tensor qkv = input.detach().requires_grad_();
      const at::Tensor out = causal_attention(kernels, Heads::of(qkv, kHeads), sequences, scores);
      run_backward({out}, {out.detach()});
      results.insert(results.end(), {out.detach(), qkv.grad()});
    }
  }
  for (at::Tensor& result : results) result = result.flatten().to(at::kCPU, at::kFloat);
  return at::cat(results);
}

// The output is linear in the values. So if backward drops what forward did, the dot product of the
// values with their gradient equals the output's squared norm.
bool drops_alike_in_backward(RaggedAttention kernel, at::Device device, DType dtype,
                             int64_t head_size) {
  const c10::AutoGradMode with_gradients(true);
  const at::Tensor qkv = trial_input(device, dtype, head_size).requires_grad_();
  const at::Tensor out =
      ragged_attention(kernel, Heads::of(qkv, kHeads), SequenceLayout::of(kLengths),
                       trial_scores(head_size), {.rate = 0.5});
  run_backward({out}, {out.detach()});
  const auto values_in = [](const at::Tensor& all) {
    return Heads::of(all.detach(), kHeads).parts[2].to(at::kCPU, at::kFloat);
  };
  return at::allclose(values_in(qkv).mul(values_in(qkv.grad())).sum(),
                      out.detach().to(at::kCPU, at::kFloat).square().sum(), 0.02);
}

std::optional<std::string> fault_of(RaggedAttention kernel, at::Device device, DType dtype,
                                    int64_t head_size, bool drops) {
  const at::Tensor expected = trial(RaggedAttention::kNone, at::kCPU, DType::kFp32, head_size);
  return fault_in([&]() -> std::optional<std::string> {
    if (!at::allclose(trial(kernel, device, dtype, head_size), expected, 0.05, 0.1))
      return "it gives wrong answers";
    if (drops && !drops_alike_in_backward(kernel, device, dtype, head_size))
      return "it gives wrong answers with dropout";
    return {};
  });
}

// Only scores far below zero trigger this bug, so no trial would find it (pytorch#196678).
bool cudnn_can_give_nan(int64_t length) { return length % 128 == 64; }

// The lengths in a typical tile that cuDNN has work in; empty if there is none.
std::vector<int64_t> tile_for_cudnn(const AttentionOptions& attention) {
  const CudnnLengths taken = lengths_for_cudnn(attention);
  if (taken.equal > 0) return std::vector<int64_t>(attention.equal.value().count, taken.equal);
  for (const std::vector<int64_t>& tile : attention.tiles) {
    if (!cudnn_batches(taken, tile).empty()) return tile;
  }
  return {};
}

// Runs attention forward and backward on one tile, with cuDNN or with flash alone.
class TileTrial {
 public:
  TileTrial(const AttentionOptions& attention, const Device& gpu, DType dtype,
            std::span<const int64_t> lengths)
      : attention_(attention), gpu_(gpu), sequences_(SequenceLayout::of(lengths)) {
    const BorrowedGenerator generator(gpu.aten(), 1);
    qkv_ = at::randn({sequences_.query_offsets.back(), attention.heads + 2 * attention.kv_heads,
                      attention.head_size},
                     at::dtype(scalar_type(dtype)).device(gpu.aten()));
  }

  std::optional<std::string> fault() const {
    return fault_in([&]() -> std::optional<std::string> {
      const auto close = [](const at::Tensor& a, const at::Tensor& b) {
        return at::allclose(a, b, 0.05, 0.1);
      };
      if (std::ranges::equal(run(/*cudnn=*/true), run(/*cudnn=*/false), close)) return {};
      return "it gives wrong answers";
    });
  }

  // Returns the output and the input's gradient.
  Tensors run(bool cudnn) const {
    Kernels kernels{.cudnn = cudnn ? lengths_for_cudnn(attention_) : CudnnLengths{}};
    std::ranges::fill(kernels.ragged_attention, RaggedAttention::kFlash);
    const c10::AutoGradMode with_gradients(true);
    const at::Tensor leaf = qkv_.detach().requires_grad_();
    const at::Tensor out = causal_attention(kernels, Heads::of(leaf, attention_.heads), sequences_,
                                            trial_scores(attention_.head_size));
    run_backward({out}, {out.detach()});
    return {out.detach(), leaf.grad()};
  }

  double seconds(bool cudnn) const {
    const Buffer input(qkv_.flatten());
    const double start = seconds_now();
    gpu_.compute().submit({"trial"}, {.reads = {input}}, [&] { run(cudnn); });
    input.wait();
    return seconds_now() - start;
  }

 private:
  const AttentionOptions& attention_;
  const Device& gpu_;
  SequenceLayout sequences_;
  at::Tensor qkv_;
};

}  // namespace

RaggedAttention choose_attention(const Device& gpu, DType dtype, int64_t head_size, bool drops,
                                 Log& log) {
  for (const RaggedAttention kernel : kernels_of(gpu.kind(), dtype, head_size, drops)) {
    const std::optional<std::string> fault = fault_of(kernel, gpu.aten(), dtype, head_size, drops);
    if (!fault) return kernel;
    log.warning(formatted(
        "attention cannot use {} in {} on this {}, so a slower equivalent runs instead: {}",
        describe_attention(kernel, {}), name_of(dtype), gpu.kind().name, *fault));
  }
  return RaggedAttention::kNone;
}

std::optional<std::string> outside_cudnns_range(const AttentionOptions& attention,
                                                RaggedAttention ragged) {
  if (ragged != RaggedAttention::kFlash) return "it needs 16 bits, and Ampere or later";
  if (attention.head_size > kWidestCudnnHead || attention.head_size % 8 != 0 ||
      attention.has_sinks || attention.widest_head != attention.head_size ||
      attention.heads % attention.kv_heads != 0)
    return "it does not take this model's heads";
  if (attention.drops || attention.scores.softcap > 0)
    return "the model's attention has dropout or soft-capping";
  if (!tile_for_cudnn(attention).empty()) return std::nullopt;
  if (attention.longest > attention.scores.window)
    return "the samples are longer than the model's sliding window";
  if (attention.equal && cudnn_can_give_nan(attention.equal->length))
    return formatted("its backward can give NaN on samples of {} tokens", attention.equal->length);
  return formatted(
      "it takes at most {} tokens at once, in samples of one length or of at least {} tokens",
      kMostTokensForCudnn, shortest_for_cudnn(attention.heads, attention.head_size));
}

CudnnLengths lengths_for_cudnn(const AttentionOptions& attention) {
  const int64_t longest = std::min(attention.scores.window, kMostTokensForCudnn);
  if (attention.equal) {
    const auto [count, length] = *attention.equal;
    if (length >= 2 && length <= longest && count * length <= kMostTokensForCudnn &&
        !cudnn_can_give_nan(length))
      return {.equal = length};
  }
  return {.shortest = shortest_for_cudnn(attention.heads, attention.head_size),
          .longest = std::min(attention.longest, longest)};
}

std::optional<std::string> fault_of_padded_cudnn(const AttentionOptions& attention,
                                                 const Device& gpu, DType dtype) {
  const CudnnLengths taken = lengths_for_cudnn(attention);
  if (taken.equal > 0) return std::nullopt;
  for (int64_t length = taken.shortest; length <= taken.longest;
       length = padded_for_cudnn(length) + 1) {
    if (auto fault = TileTrial(attention, gpu, dtype, std::array{length}).fault()) return fault;
  }
  return std::nullopt;
}

CudnnTrial try_cudnn(const AttentionOptions& attention, const Device& gpu, DType dtype) {
  const TileTrial trial(attention, gpu, dtype, tile_for_cudnn(attention));
  const std::optional<std::string> fault = trial.fault();
  if (fault || attention.choice != AttentionChoice::kFaster) return {fault};
  // The kernels take turns and each one's best time counts, since other jobs may share the GPU.
  double flash = INFINITY;
  double cudnn = INFINITY;
  for (int turn = 0; turn < 5; ++turn) {
    flash = std::min(flash, trial.seconds(/*cudnn=*/false));
    cudnn = std::min(cudnn, trial.seconds(/*cudnn=*/true));
  }
  return {.gain = flash / cudnn};
}

std::string describe_attention(RaggedAttention kernel, const AttentionOptions& attention) {
  const AttentionScores& scores = attention.scores;
  if (scores.softcap > 0)
    return "blockwise matmuls, since no library's kernel supports soft-capping";
  if (kernel == RaggedAttention::kNone) return "blockwise matmuls";
  if (kernel == RaggedAttention::kFlash) return "the flash kernel";
  if (attention.has_sinks)
    return "blockwise matmuls, since only the flash kernel supports attention sinks";
  return scores.window == AttentionScores().window
             ? "the memory-efficient kernel"
             : "the memory-efficient kernel, and blockwise matmuls past the sliding window";
}

}  // namespace zerotrain
