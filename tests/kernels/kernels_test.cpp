#include "kernels/kernels.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <map>
#include <set>

#include "core/file.h"
#include "kernels/array.h"
#include "kernels/attention/attention.h"
#include "kernels/attention/choice.h"
#include "kernels/attention/cudnn.h"
#include "kernels/autograd.h"
#include "kernels/experts/grouped_check.h"
#include "kernels/experts/grouped_matmul.h"
#include "kernels/experts/routing.h"
#include "kernels/head_loss.h"
#include "kernels/moment_codes.h"
#include "kernels/self_check.h"
#include "tests/kernels/shim/scheduler.h"
#include "tests/support/errors.h"

namespace zerotrain {
namespace {

struct Implementation {
  std::string name;
  Kernels kernels;
  at::Device device = at::kCPU;
  std::vector<std::string> rejections;  // the attention kernels that the start-up trial rejected
};

// Only a GPU's tensors tell the delta rule that its kernels need bf16.
std::optional<std::string> difference_in(const Implementation& implementation,
                                         const KernelCheck& check, const Trial& trial) {
  if (implementation.name == "cuda_on_host" && check.chains_matmuls && trial.dtype != DType::kBf16)
    return std::nullopt;
  return difference_from_reference(check, implementation.kernels, trial);
}

// FP8's kernels have a test of their own.
std::vector<KernelCheck> all_checks() { return kernel_checks(KernelFamilies::all(/*gpu=*/false)); }

bool on_gpu() { return environment("ZEROTRAIN_TEST_DEVICE") == "cuda"; }

std::unique_ptr<Device> open_gpu() { return make_cuda_device(0, std::make_shared<Cancellation>()); }

std::vector<Implementation> implementations() {
  if (on_gpu()) {
    const std::unique_ptr<Device> gpu = open_gpu();
    Kernels kernels = cuda_kernels();
    test::RecordingLog log;
    for (const DType dtype : {DType::kFp32, DType::kBf16, DType::kFp16})
      kernels.ragged_attention[static_cast<size_t>(dtype)] =
          choose_attention(*gpu, dtype, 64, /*drops=*/true, log);
    return {{"cuda", kernels, gpu->aten(), log.warnings}};
  }
  std::vector<Implementation> all = {{"cuda_on_host", shim::cuda_kernels_on_host()}};
  for (const CpuKernels& variant : supported_cpu_kernels())
    all.push_back({variant.instruction_set, variant.fused});
  return all;
}

class KernelTest : public testing::TestWithParam<Implementation> {
  // No kernel may be rejected, or the tests would pass on the blockwise attention that takes its
  // place.
  void SetUp() override { EXPECT_THAT(GetParam().rejections, testing::IsEmpty()); }
};

TEST_P(KernelTest, SpecializedKernelsPassTheirStartUpTrials) {
  for (const KernelCheck& check : all_checks()) {
    if (!check.is_specialized && !check.chains_matmuls) continue;
    for (const Trial& trial : start_up_trials(check, GetParam().device))
      ASSERT_EQ(difference_in(GetParam(), check, trial), std::nullopt) << check.name;
  }
}

// The rows are as long as published models', and fill several blocks. Attention's are as long as
// Gemma 2's context. The delta rule's trials always have the published heads.
TEST_P(KernelTest, EqualsItsReferenceAtRealSizes) {
  const std::vector<int64_t> of_experts = {768, 2048, 2880};
  std::map<std::string, std::pair<int64_t, std::vector<int64_t>>> rows_and_lengths = {
      {"optimizer_update in 8 bits", {5, {14336}}}, {"log_sum_exp", {2, {151936}}},
      {"norm_backward", {7, {1536, 2048, 4096}}},   {"attention_weights", {32, {8256}}},
      {"attention_weights_backward", {32, {8256}}}, {"spread_rows", {43, of_experts}},
      {"activate_routed", {43, of_experts}},        {"activate_routed_backward", {43, of_experts}},
      {"combine_rows", {43, of_experts}},           {"convolve", {43, {10240}}},
      {"convolve_backward", {43, {10240}}},         {"gated_norm", {257, {128, 512}}}};
  for (const KernelCheck& check : all_checks()) {
    const auto entry = rows_and_lengths.extract(check.name);
    if (entry.empty()) continue;
    for (const int64_t columns : entry.mapped().second) {
      const Trial trial{GetParam().device, DType::kBf16, entry.mapped().first, columns};
      ASSERT_EQ(difference_in(GetParam(), check, trial), std::nullopt) << check.name;
    }
  }
  EXPECT_THAT(rows_and_lengths, testing::IsEmpty());
}

// The row lengths straddle a vector, a warp, a block and a CPU thread's span.
TEST_P(KernelTest, EqualsItsReferenceAtOddSizesAndUnalignedStarts) {
  const std::vector<std::pair<int64_t, int64_t>> sizes = {
      {1, 1}, {2, 7}, {3, 8}, {5, 17}, {37, 64}, {2, 255}, {1, 2048}, {3, 2049}, {2, 9001}};
  for (const KernelCheck& check : all_checks()) {
    for (const DType dtype : {DType::kFp32, DType::kBf16, DType::kFp16}) {
      for (const auto& [rows, columns] : sizes) {
        for (const int64_t misalignment : {0, 3}) {
          const Trial trial{GetParam().device, dtype, rows, columns, misalignment};
          ASSERT_EQ(difference_in(GetParam(), check, trial), std::nullopt) << check.name;
        }
      }
    }
  }
}

// The first array is longer than a grid or a table of partial sums covers at once.
TEST_P(KernelTest, TheNormSeesEveryElementAndAnyThatIsNotFinite) {
  const auto sum_squares = [](const at::Tensor& values) {
    const at::Tensor total = at::zeros({1}, values.options().dtype(at::kDouble));
    GetParam().kernels.sum_squares({values.numel(), array_of(values), total.data_ptr<double>()});
    return total.item<double>();
  };
  const int64_t count = (int64_t{1} << 24) + 5;
  EXPECT_EQ(sum_squares(at::full({count}, 2, at::dtype(at::kBFloat16).device(GetParam().device))),
            4 * count);
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    for (const float poison : {NAN, -INFINITY}) {
      const at::Tensor values = at::zeros({4099}, at::dtype(type).device(GetParam().device));
      values[4098] = poison;
      EXPECT_FALSE(std::isfinite(sum_squares(values)));
    }
  }
}

// The first size has more routed tokens than a GPU's segments take at their shortest.
TEST_P(KernelTest, RoutedTokensAreSortedStablyAtRealSizes) {
  at::manual_seed(0);
  for (const auto& [tokens, experts] :
       {std::pair<int64_t, int64_t>(17001, 128), {300, kMostExperts}}) {
    Kernels kernels = GetParam().kernels;
    kernels.route = reference_kernels().route;
    const RoutedTokens routed =
        route_tokens(kernels, at::randn({tokens, experts}).to(GetParam().device), 8, true);
    const at::Tensor ids = routed.ids.flatten().cpu();
    const at::Tensor order = ids.argsort(/*stable=*/true, 0);
    EXPECT_TRUE(routed.order.cpu().equal(order));
    EXPECT_TRUE(routed.places.flatten().cpu().equal(order.argsort()));
    EXPECT_TRUE(routed.groups.counts().cpu().equal(ids.bincount({}, experts).to(at::kFloat)));
  }
}

// A loss that hid an overflow would let a ruined step through.
TEST_P(KernelTest, TheLossPassesOnALogitThatIsNotFinite) {
  for (const float poison : {NAN, INFINITY}) {
    const at::Tensor logits = at::zeros({1, 50}, at::dtype(at::kHalf).device(GetParam().device));
    logits[0][20] = poison;
    const at::Tensor loss =
        cross_entropy(GetParam().kernels, {logits, logits.new_zeros({1}, at::kLong), 1.0});
    EXPECT_FALSE(loss.isfinite().item<bool>());
    EXPECT_FALSE(logits.isfinite().all().item<bool>());
  }
}

TEST_P(KernelTest, TheChunkedHeadEqualsPyTorchsCrossEntropy) {
  at::manual_seed(0);
  const at::Tensor hidden = at::randn({23, 10}, GetParam().device).requires_grad_();
  const at::Tensor weight = at::randn({37, 10}, GetParam().device).requires_grad_();
  const at::Tensor targets = at::randint(37, {23}, hidden.options().dtype(at::kLong));
  const at::Tensor seed = at::full({}, 0.25, GetParam().device);

  const at::Tensor expected =
      at::cross_entropy_loss(hidden.mm(weight.t()), targets, {}, at::Reduction::Sum);
  run_backward({expected}, {seed});
  const at::Tensor hidden_gradient = std::exchange(hidden.mutable_grad(), at::Tensor());
  const at::Tensor weight_gradient = weight.grad().clone();

  const at::Tensor loss = head_loss(GetParam().kernels, hidden, {weight}, targets, cross_entropy,
                                    0.25, /*chunk_rows=*/5);
  run_backward({loss}, {seed});
  EXPECT_TRUE(at::allclose(loss, expected, 1e-5));
  EXPECT_TRUE(at::allclose(hidden.grad(), hidden_gradient, 1e-4, 1e-6));
  EXPECT_TRUE(at::allclose(weight.grad(), 2 * weight_gradient, 1e-4, 1e-5));  // it accumulates
}

// On a GPU the vocabulary of 37 is padded, and soft-capping must not give the padding a
// probability.
TEST_P(KernelTest, EveryFormOfTheHeadTakesABiasAndSoftCapping) {
  at::manual_seed(0);
  const Kernels& kernels = GetParam().kernels;
  const auto leaf = [](at::IntArrayRef shape) {
    return at::randn(shape, GetParam().device).requires_grad_();
  };
  const Tensors leaves = {leaf({23, 10}), leaf({37, 10}), leaf({37})};
  const at::Tensor& hidden = leaves[0];
  const Head head{.weight = leaves[1], .bias = leaves[2], .softcap = 2};
  const at::Tensor targets = at::arange(14, 37, hidden.options().dtype(at::kLong));
  const auto summed_loss = [&](const at::Tensor& logits) {
    return at::cross_entropy_loss(logits, targets, {}, at::Reduction::Sum);
  };
  const auto with_gradients = [&](const at::Tensor& loss) {
    run_backward({loss}, {loss.new_ones({})});
    Tensors all = {loss.detach().flatten()};
    for (const at::Tensor& input : leaves)
      all.push_back(std::exchange(input.mutable_grad(), input.new_zeros(input.sizes())).flatten());
    return at::cat(all);
  };
  const at::Tensor expected =
      with_gradients(summed_loss(((hidden.mm(head.weight.t()) + head.bias) / 2).tanh() * 2));
  const auto is_right = [&](const at::Tensor& loss) {
    return at::allclose(with_gradients(loss), expected, 1e-4, 1e-5);
  };
  EXPECT_TRUE(is_right(head_loss(kernels, hidden, head, targets, cross_entropy, 1, 5)));
  EXPECT_TRUE(is_right(-target_log_probabilities(kernels, hidden, head, targets, 5).sum()));
  EXPECT_TRUE(is_right(summed_loss(head_logits(kernels, hidden, head))));
}

// Compares attention with its definition, in fp64. The lengths straddle a block of queries.
void expect_exact_attention(const Implementation& tested, const AttentionScores& rule,
                            const std::vector<int64_t>& lengths = {1, 63, 63, 64, 270, 2},
                            const std::vector<int64_t>& head_sizes = {6, 64, 80, 200}) {
  const at::Tensor sequence_of_token = at::repeat_interleave(at::tensor(at::ArrayRef(lengths)));
  const at::Tensor allowed = sequence_of_token.eq(sequence_of_token.unsqueeze(1))
                                 .tril()
                                 .triu(1 - std::min(rule.window, sequence_of_token.size(0)));
  for (const auto& [type, tolerance] :
       {std::pair(at::kFloat, 1e-5), {at::kBFloat16, 1e-2}, {at::kHalf, 2e-3}}) {
    if (type == at::kFloat && tested.kernels.cudnn.any()) continue;
    for (const int64_t head_size : head_sizes) {
      at::manual_seed(0);
      const at::Tensor qkv = at::randn({allowed.size(0), 4 + 2 + 2, head_size}, type)
                                 .to(tested.device)
                                 .requires_grad_();
      const at::Tensor out =
          causal_attention(tested.kernels, Heads::of(qkv, 4), SequenceLayout::of(lengths), rule);
      const at::Tensor seed = at::randn(out.sizes(), type);
      run_backward({out}, {seed.to(out.device())});

      const at::Tensor exact = qkv.detach().cpu().to(at::kDouble).requires_grad_();
      const Tensors parts = exact.transpose(0, 1).split_with_sizes({4, 2, 2});
      at::Tensor scores = parts[0].bmm(parts[1].repeat_interleave(2, 0).mT()) * rule.scale;
      if (rule.softcap > 0) scores = (scores / rule.softcap).tanh() * rule.softcap;
      const at::Tensor expected = scores.masked_fill(~allowed, -INFINITY)
                                      .softmax(2)
                                      .bmm(parts[2].repeat_interleave(2, 0))
                                      .transpose(0, 1)
                                      .flatten(1);
      run_backward({expected}, {seed.to(at::kDouble)});
      for (const auto& [got, want] : {std::pair(out, expected), {qkv.grad(), exact.grad()}}) {
        EXPECT_LT(((got.cpu() - want).abs().max() / want.abs().max()).item<double>(), tolerance)
            << type << head_size;
      }
    }
  }
}

TEST_P(KernelTest, AttentionIsCausalWithinEachSequence) {
  expect_exact_attention(GetParam(), {0.2F});
}

// On a GPU these sequences take several calls, so that the workspace stays small.
TEST_P(KernelTest, AttentionTakesOneLongSequenceAmongManyShort) {
  std::vector<int64_t> lengths(41, 3);
  lengths[17] = 150;
  expect_exact_attention(GetParam(), {0.125F}, lengths);
}

// The window is longer than some sequences, and ends inside a block of the others.
TEST_P(KernelTest, AttentionKeepsToItsWindowAndSoftCapping) {
  expect_exact_attention(GetParam(), {.scale = 0.125F, .softcap = 2, .window = 63});
}

// A trained model's scores reach Gemma 2's soft-capping limit, and 16 bits cannot tell such scores
// apart.
TEST_P(KernelTest, AttentionRoundsNoScoreToSixteenBits) {
  expect_exact_attention(GetParam(), {.scale = 0.7F, .softcap = 50});
}

// Catches a block of keys taken for wholly visible when one pair in it is just out of reach.
TEST_P(KernelTest, AttentionKeepsToAWindowOfSeveralBlocks) {
  expect_exact_attention(GetParam(), {.scale = 0.125F, .window = 191});
}

// On a GPU, blocks of queries start inside a sequence, within its window and past it, and the last
// one has padded keys.
TEST_P(KernelTest, SoftCappedAttentionSpansSequencesAndBlocks) {
  expect_exact_attention(GetParam(), {.scale = 0.25F, .softcap = 5, .window = 300},
                         {403, 3, 640, 5}, {16});
}

// A dropout rate that keeps everything still takes dropout's code path, which on a GPU in fp32 uses
// padded batches.
TEST_P(KernelTest, AttentionWithDropoutKeepsItsSequencesApart) {
  const std::vector<int64_t> lengths = {40, 1, 17, 300, 300, 300, 9, 33};
  at::manual_seed(0);
  const at::Tensor input = at::randn({1000, 4 + 2 + 2, 20}, GetParam().device);
  const auto results = [&](double rate) {
    const at::Tensor qkv = input.detach().requires_grad_();
    const Dropout dropout{.rate = rate,
                          .row_keys = at::arange(1000, input.options().dtype(at::kLong))};
    const at::Tensor out = causal_attention(GetParam().kernels, Heads::of(qkv, 4),
                                            SequenceLayout::of(lengths), {0.2F}, dropout);
    run_backward({out}, {out.detach()});
    return at::cat({out.detach().flatten(), qkv.grad().flatten()});
  };
  EXPECT_TRUE(at::allclose(results(1e-12), results(0), 1e-4, 1e-4));
}

// The mask is keyed by token and head, so blockwise attention drops what the CPU's kernel does.
TEST_P(KernelTest, SoftCappedAttentionDropsTheSameWeightsEverywhere) {
  at::manual_seed(0);
  const at::Tensor input = at::randn({603, 4 + 2 + 2, 16});
  const at::Tensor row_keys = at::randint(int64_t{1} << 32, {603}, at::kLong);
  const auto results = [&](const Kernels& kernels, at::Device device) {
    const at::Tensor qkv = input.to(device).detach().requires_grad_();
    const at::Tensor out = causal_attention(
        kernels, Heads::of(qkv, 4), SequenceLayout::of(std::array<int64_t, 3>{450, 1, 152}),
        {.scale = 0.25F, .softcap = 5, .window = 50},
        {.rate = 0.3, .key = 7, .row_keys = row_keys.to(device), .first = 4});
    run_backward({out}, {out.detach()});
    return at::cat({out.detach().flatten(), qkv.grad().flatten()}).cpu();
  };
  EXPECT_TRUE(at::allclose(results(GetParam().kernels, GetParam().device),
                           results(best_cpu_kernels().fused, at::kCPU), 1e-4, 1e-4));
}

// In each block the first gradient keeps the scale as it is. The other second moments decay by far
// less than a code in each step, and the last one is far below the least code.
TEST_P(KernelTest, EightBitMomentsAreRoundedWithoutBias) {
  constexpr int64_t kBlocks = 32;
  constexpr int64_t kCount = kBlocks * kMomentBlock;
  constexpr int kSteps = 100;
  const at::Tensor values = at::full({kBlocks, kMomentBlock}, 0.25);
  const at::Tensor gradient = at::zeros_like(values);
  for (const at::Tensor& tensor : {values, gradient}) tensor.select(1, 0).fill_(1);
  values.select(1, -1).fill_(1e-20);
  const at::Tensor words = at::zeros({moment_words(kCount)});
  encode_moments(Moment::kSecond, values.data_ptr<float>(), kCount, words.data_ptr());
  const at::Device device = GetParam().device;
  const Tensors arrays = {gradient.to(device), gradient.clone().to(device),
                          at::zeros_like(words).to(device), words.to(device)};
  for (uint32_t step = 0; step < kSteps; ++step) {
    GetParam().kernels.optimizer_update({kCount,
                                         array_of(arrays[0]),
                                         array_of(arrays[1]),
                                         array_of(arrays[2]),
                                         array_of(arrays[3]),
                                         {},
                                         {.beta2 = 0.999F, .gain2 = 0.001F, .epsilon = 1},
                                         {.key = step * 0x9E3779B9},
                                         /*has_8bit_moments=*/true});
  }
  decode_moments(Moment::kSecond, arrays[3].cpu().data_ptr(), kCount, values.data_ptr<float>());
  EXPECT_NEAR(values.slice(1, 1, -1).mean().item<double>(), 0.25 * std::pow(0.999, kSteps), 0.003);
  EXPECT_GT(values.min().item<float>(), 0);
}

// Rounding to nearest would lose every one of these updates.
TEST_P(KernelTest, SixteenBitStateIsRoundedWithoutBias) {
  constexpr int64_t kCount = 1 << 14;
  const at::Tensor state =
      at::full({4, kCount}, 1, at::dtype(at::kBFloat16).device(GetParam().device));
  for (uint32_t step = 0; step < 4; ++step) {
    GetParam().kernels.optimizer_update(
        {kCount,
         array_of(state[0]),
         array_of(state[1]),
         array_of(state[2]),
         array_of(state[3]),
         {},
         {.keep = 0.9995F, .beta1 = 0.9995F, .gain1 = 0, .beta2 = 0.9995F, .gain2 = 0},
         {.key = step * 0x9E3779B9}});
  }
  for (int row = 1; row < 4; ++row)
    EXPECT_NEAR(state[row].to(at::kDouble).mean().item<double>(), std::pow(0.9995, 4), 1e-4);
}

INSTANTIATE_TEST_SUITE_P(All, KernelTest, testing::ValuesIn(implementations()),
                         [](const auto& test) { return test.param.name; });

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!on_gpu()) GTEST_SKIP() << "it needs a GPU";
    gpu_ = open_gpu();
  }

  std::unique_ptr<Device> gpu_;
  test::RecordingLog log_;
};

TEST_F(Gpu, StartUpFindsNoFaultyKernel) {
  kernels_for(*gpu_, KernelFamilies::all(/*gpu=*/true), log_);
  EXPECT_THAT(log_.warnings, testing::IsEmpty());
}

TEST_F(Gpu, CutlassGroupedMatmulEqualsOneMatmulForEachExpert) {
  if (!has_cutlass() || gpu_->kind().major_capability < 8) GTEST_SKIP() << "it needs CUTLASS";
  // The experts' rows start and end at, before and after the edges of tiles.
  const std::vector<int64_t> sizes = {128, 0, 0, 127, 1, 1, 256, 129, 5, 31, 33};
  GroupedTrial many_experts{{}, 8, 24};
  for (size_t expert = 0; expert < 128; ++expert)
    many_experts.counts.push_back(sizes[expert % sizes.size()]);
  const GroupedTrial real_widths{{0, 131}, 2048, 1536};
  for (const auto& [dtype, trial] : {std::pair(DType::kFp16, GroupedTrial()),
                                     {DType::kBf16, many_experts},
                                     {DType::kBf16, real_widths}}) {
    EXPECT_EQ(fault_in_grouped_matmul(GroupedKernel::kCutlass, cuda_kernels(), gpu_->aten(), dtype,
                                      trial),
              std::nullopt);
  }
}

TEST_F(Gpu, AttentionGetsTheGpusBestKernel) {
  using enum RaggedAttention;
  for (const int64_t head_size : {6, 64, 128, 256, 512}) {
    const bool has_flash = gpu_->kind().has_bf16 && head_size <= kWidestFlashHead;
    for (const bool drops : {false, true}) {
      const RaggedAttention kernel = choose_attention(*gpu_, DType::kFp16, head_size, drops, log_);
      if (drops && head_size == 256) {
        EXPECT_NE(kernel, kNone);  // which one depends on the GPU's shared memory
      } else {
        EXPECT_EQ(kernel, has_flash ? kFlash : kMemoryEfficient);
      }
      EXPECT_EQ(choose_attention(*gpu_, DType::kFp32, head_size, drops, log_), kMemoryEfficient);
    }
  }
  EXPECT_THAT(log_.warnings, testing::IsEmpty());
}

// The padding is the next sequences' tokens, or zeros at the tile's end, or absent at a length of
// 256. Flash takes the sequences that are too short or too long.
TEST_F(Gpu, CudnnTakesPaddedSequences) {
  if (!gpu_->kind().has_bf16) GTEST_SKIP() << "cuDNN's attention needs Ampere";
  Implementation tested = implementations().front();
  tested.kernels.cudnn = {.shortest = 64, .longest = 260};
  for (const std::vector<int64_t>& lengths :
       {std::vector<int64_t>{5, 192, 1, 30, 256, 261, 64, 130, 3}, {129}}) {
    ASSERT_FALSE(cudnn_batches(tested.kernels.cudnn, lengths).empty());
    expect_exact_attention(tested, {0.125F}, lengths, {64});
  }
}

// LibTorch compiles this operator as it runs. The builtins that are installed with the toolkit, if
// any, may be of another release than the NVRTC that it has loaded.
TEST_F(Gpu, NvrtcHasItsOwnBuiltins) {
  ::setenv("USE_PYTORCH_KERNEL_CACHE", "0", /*replace=*/1);  // or it may compile nothing
  EXPECT_NEAR(at::full({1}, 5.0, gpu_->aten()).lgamma().item<double>(), std::log(24), 1e-5);
  const std::string mapped = read_text_file("/proc/self/maps");
  const auto folder_of = [&](const char* library) {
    const size_t name = mapped.find(library);
    const size_t start = mapped.rfind(' ', name);
    return name == std::string::npos ? library : mapped.substr(start, name - start);
  };
  EXPECT_EQ(folder_of("libnvrtc-builtins.so"), folder_of("libnvrtc.so"));
}

TEST(Cudnn, PadsLittleAndToFewLengths) {
  std::set<int64_t> padded;
  for (int64_t length = shortest_for_cudnn(128, 128); length <= kMostTokensForCudnn; ++length) {
    const int64_t with_padding = *padded.insert(padded_for_cudnn(length)).first;
    ASSERT_TRUE(with_padding >= length && 4 * with_padding < 5 * length) << length;
    ASSERT_EQ(with_padding % 128, 0) << length;
  }
  EXPECT_EQ(padded.size(), 21);
}

TEST(Cudnn, LeavesATileOfMostlyShortSequencesToFlash) {
  const CudnnLengths taken{.shortest = 1024, .longest = 4096};
  std::vector<int64_t> lengths = {500, 2000, 500};
  EXPECT_EQ(cudnn_batches(taken, lengths).size(), 1);
  lengths.resize(10, 500);
  EXPECT_THAT(cudnn_batches(taken, lengths), testing::IsEmpty());
}

// A matrix inside a larger one, in row-major or column-major order.
at::Tensor strided(int64_t rows, int64_t columns, at::ScalarType type, bool by_columns) {
  if (by_columns) return strided(columns, rows, type, false).t();
  return at::randn({rows, columns + 3}, type).narrow(1, 1, columns);
}

// The sizes straddle a tile, a strip, a pass and a task.
TEST(Matmul, EqualsTheExactMatmulForEveryLayout) {
  at::manual_seed(0);
  const auto start = [](const at::Tensor& matrix) {
    return Array{matrix.data_ptr(), dtype_of(matrix)};
  };
  const std::vector<Shape> sizes = {{1, 1, 1},      {9, 17, 3},    {7, 49, 33},    {40, 215, 64},
                                    {17, 35, 2101}, {1030, 20, 5}, {3, 1201, 1030}};
  for (const CpuKernels& variant : supported_cpu_kernels()) {
    for (const auto& [type, tolerance] :
         {std::pair(at::kFloat, 1e-5), {at::kBFloat16, 0x1p-8}, {at::kHalf, 0x1p-11}}) {
      for (const Shape& size : sizes) {
        for (int form = 0; form < 4; ++form) {
          const at::Tensor a = strided(size[0], size[2], type, form / 2 == 1);
          const at::Tensor b = strided(size[2], size[1], type, form % 2 == 1);
          const at::Tensor bias = form == 1 ? at::randn({size[1]}, type) : at::Tensor();
          const at::Tensor around = at::randn({size[0] + 1, size[1] + 1}, type);
          const at::Tensor expected = around.to(at::kDouble);
          const at::Tensor inside = expected.narrow(0, 0, size[0]).narrow(1, 0, size[1]);
          inside.addmm_(a.to(at::kDouble), b.to(at::kDouble), form == 2 ? 1 : 0);
          if (bias.defined()) inside.add_(bias);
          variant.matmul({size[0],
                          size[1],
                          size[2],
                          {start(a), a.stride(0), a.stride(1)},
                          {start(b), b.stride(1), b.stride(0)},
                          array_of(bias),
                          start(around),
                          around.stride(0),
                          form == 2});
          ASSERT_TRUE(at::allclose(around.to(at::kDouble), expected, tolerance, 2e-4))
              << variant.instruction_set << " " << type << " " << describe(size) << " " << form;
        }
      }
    }
  }
}

TEST(SelfCheck, ReplacesOnlyAFaultyKernelAndSaysSo) {
  Kernels kernels = best_cpu_kernels().fused;
  const auto sound = kernels.sum_squares;
  kernels.optimizer_update = [](const OptimizerUpdate& op) {
    OptimizerUpdate without_tail = op;
    without_tail.count -= op.count % 8;
    best_cpu_kernels().fused.optimizer_update(without_tail);
  };
  test::RecordingLog log;
  kernels = without_faulty_kernels(kernels, {}, at::kCPU, log);
  EXPECT_EQ(kernels.optimizer_update, reference_kernels().optimizer_update);
  EXPECT_EQ(kernels.sum_squares, sound);
  EXPECT_THAT(log.warnings, testing::ElementsAre(testing::HasSubstr("optimizer_update")));
}

}  // namespace
}  // namespace zerotrain
