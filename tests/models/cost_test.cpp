// Holds each kind of sublayer's Cost to what it takes on simulated GPUs. Run it under
// `simulated_gpu --gpus 2 --no-values`.
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <gmock/gmock.h>
#include <sys/wait.h>

#include "engine/kernel_choice.h"
#include "kernels/autograd.h"
#include "models/sublayers/sublayer.h"
#include "tests/simulator/machine.h"

namespace zerotrain {
namespace {

constexpr int64_t kHiddenSize = 2048;
constexpr int64_t kTokens = 2048;
constexpr int64_t kHiddenBytes = 2 * kTokens * kHiddenSize;

// A kind of sublayer that has no example here does not compile.
AttentionSpec example(AttentionSpec spec) {
  spec.input_modules = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
  spec.output_module = "self_attn.o_proj";
  std::tie(spec.heads, spec.kv_heads, spec.head_size) = std::tuple(16, 4, 128);
  spec.rope.reset();
  return spec;
}

LinearAttentionSpec example(const LinearAttentionSpec& /*spec*/) {
  return {"linear_attn", {8, 16, 128, 128}, 4};
}

GatedConvolutionSpec example(const GatedConvolutionSpec& /*spec*/) { return {"conv", 3}; }

MlpSpec example(const MlpSpec& /*spec*/) {
  return {{"mlp.gate_proj", "mlp.up_proj"}, "mlp.down_proj", 6144, Activation::kSilu, true};
}

MoeSpec example(const MoeSpec& /*spec*/) {
  return {.module = "mlp.experts",
          .router = "mlp.gate",
          .count = 8,
          .top_k = 4,
          .intermediate_size = 768};
}

SharedExpertSpec example(const SharedExpertSpec& spec) {
  return {example(spec.experts), example(spec.mlp), "mlp.shared_expert_gate"};
}

LayerEmbeddingSpec example(const LayerEmbeddingSpec& /*spec*/) { return {.rows = 64, .size = 256}; }

struct Setting {
  const char* name;
  bool lora = false;
  bool recompute_elementwise = false;
  Grid grid;
  int64_t tokens = kTokens;
  CudnnLengths cudnn;
};

constexpr std::array kSettings = {Setting{"full"}, Setting{"LoRA", true},
                                  Setting{"recomputing elementwise", false, true},
                                  Setting{"tensor-parallel", false, false, {.tensor = 2}},
                                  Setting{"sequence-parallel", false, false, {.sequence = 2}}};

// One sublayer on one GPU, with its weights and their gradients.
class Bench {
 public:
  Bench(const SublayerKind& kind, const Setting& setting, Job& job)
      : gpu_(job.rank()),
        tokens_(setting.tokens),
        device_(make_cuda_device(gpu_, job.cancellation())),
        mesh_(job, *device_, {.grid = setting.grid}),
        kernels_(choose_kernels({.zero = {.dtype = DType::kBf16}, .attention = {.head_size = 128}},
                                *device_, job, log_)),
        engine_{.kernels = kernels_,
                .mesh = mesh_,
                .recompute_elementwise = setting.recompute_elementwise} {
    kernels_.cudnn = setting.cudnn;
    Architecture model;
    model.hidden_size = kHiddenSize;
    model.layers.resize(1);
    TensorParallelPlan plan(mesh_.position().tensor, {});
    TuningPlan tuning({.lora = setting.lora ? std::optional(LoraOptions()) : std::nullopt});
    const Blueprint blueprint{model, plan, tuning, mesh_.position()};
    ParameterList parameters;
    sublayer_ = std::visit(
        [&](const auto& spec) { return make_sublayer(spec, {blueprint, parameters, 0}); }, kind);
    for (const Parameter& parameter : parameters.all()) {
      weights_.push_back(zeros(parameter.shape).requires_grad_(parameter.trainable));
      if (parameter.trainable) weights_.back().mutable_grad() = zeros(parameter.shape);
    }
  }

  Cost planned() const {
    return sublayer_->cost({.tokens = tokens_,
                            .element_bytes = 2,
                            .gpu = true,
                            .recompute_elementwise = engine_.recompute_elementwise,
                            .bf16 = true});
  }

  Cost measured() {
    const at::Tensor hidden = zeros({tokens_, kHiddenSize}).requires_grad_();
    const at::Tensor d_out = zeros({tokens_, kHiddenSize});
    run_backward({forward(hidden)}, {d_out});  // cuBLAS takes its workspace once
    hidden.mutable_grad().reset();

    Cost cost;
    const int64_t before = allocated().current;
    const int64_t flops_before = count(simulator::Count::kGemmFlops);
    const int64_t sent_before = count(simulator::Count::kCollectiveBytes);
    const at::Tensor out = forward(hidden);
    const int64_t sent_in_forward = count(simulator::Count::kCollectiveBytes);
    cost.saved_bytes = allocated().current - before - 2 * hidden.numel();
    const int64_t after_forward = allocated().current;
    c10::cuda::CUDACachingAllocator::resetPeakStats(static_cast<c10::DeviceIndex>(gpu_));
    run_backward({out}, {d_out});
    cost.scratch_bytes = allocated().peak - after_forward;
    cost.flops = count(simulator::Count::kGemmFlops) - flops_before;
    cost.all_reduces = {sent_in_forward - sent_before,
                        count(simulator::Count::kCollectiveBytes) - sent_in_forward};
    return cost;
  }

 private:
  at::Tensor zeros(const Shape& shape) const {
    return at::zeros(shape, at::dtype(at::kBFloat16).device(device_->aten()));
  }

  // The copy stands for the input norm's result.
  at::Tensor forward(const at::Tensor& hidden) const {
    const std::vector<int32_t> tokens(tokens_ * mesh_.position().sequence.size);
    Batch batch = training_batch(std::array{Sequence{tokens, {}}});
    for (at::Tensor& input : batch.inputs) input = sent_to(device_->aten(), input);
    ProjectionInput normalized{hidden.clone()};
    if (engine_.recompute_elementwise) normalized.rebuild = [=] { return hidden.detach().clone(); };
    Residual shared{.embedded = hidden};
    return (*sublayer_)(weights_, {normalized, hidden, shared},
                        ForwardContext({batch, true, std::make_shared<EngineContext>(engine_)}));
  }

  c10::CachingAllocator::Stat allocated() const {
    return c10::cuda::CUDACachingAllocator::getDeviceStats(static_cast<c10::DeviceIndex>(gpu_))
        .requested_bytes[0];
  }
  int64_t count(simulator::Count which) const {
    return simulator::Machine::current().count(gpu_, which);
  }

  int gpu_;
  int64_t tokens_;
  Log log_;
  std::unique_ptr<Device> device_;
  Mesh mesh_;
  Kernels kernels_;
  EngineContext engine_;
  std::unique_ptr<Sublayer> sublayer_;
  Tensors weights_;
};

auto is_between(double least, double most) {
  return testing::ResultOf([](int64_t value) { return static_cast<double>(value); },
                           testing::AllOf(testing::Ge(least), testing::Le(most)));
}

void expect_agreement_in_memory(const Cost& planned, const Cost& measured) {
  // A shared expert counts the input that both of its parts save twice.
  const auto saved = static_cast<double>(measured.saved_bytes);
  EXPECT_THAT(planned.saved_bytes, is_between(0.99 * saved, 1.01 * saved + kHiddenBytes));
  // The plan must also cover the kernels of other GPUs, which take more scratch than this one's.
  const auto scratch = static_cast<double>(measured.scratch_bytes);
  EXPECT_THAT(planned.scratch_bytes, is_between(0.99 * scratch, 3 * scratch));
}

void expect_agreement(const Cost& planned, const Cost& measured) {
  expect_agreement_in_memory(planned, measured);
  // The simulator counts cuBLAS's FLOPs, which leave out attention's quadratic term. Gated DeltaNet
  // runs more than its model FLOPs, since it works in chunks and recomputes them.
  const auto flops = static_cast<double>(measured.flops);
  EXPECT_THAT(planned.flops, is_between(0.85 * flops, flops));
  // The simulator counts all kinds of collective together.
  Cost::Collectives sent = planned.all_reduces;
  sent.add(planned.head_exchanges);
  EXPECT_EQ(sent.forward_bytes, measured.all_reduces.forward_bytes);
  EXPECT_EQ(sent.backward_bytes, measured.all_reduces.backward_bytes);
}

template <class Spec>
class SublayerCost : public testing::Test {};

template <class... Specs>
testing::Types<Specs...> types_of(const std::variant<Specs...>& kind);
TYPED_TEST_SUITE(SublayerCost, decltype(types_of(SublayerKind())));

Job* two_ranks = nullptr;

void expect_agreement_in_each_setting(const SublayerKind& kind) {
  for (const Setting& setting : kSettings) {
    SCOPED_TRACE(setting.name);
    Bench bench(kind, setting, *two_ranks);
    expect_agreement(bench.planned(), bench.measured());
  }
}

TYPED_TEST(SublayerCost, IsWhatTheSimulatorMeasures) {
  expect_agreement_in_each_setting(example(TypeParam()));
}

TEST(LinearAttentionCost, CoversMamba) {
  for (const int64_t head_size : {64, 80}) {
    SCOPED_TRACE(head_size);
    expect_agreement_in_each_setting(
        LinearAttentionSpec{"mixer",
                            {8, 64, 128, head_size, RecurrentRule::kMamba},
                            4,
                            Activation::kSilu,
                            true,
                            false,
                            1e-3});
  }
}

TEST(AttentionCost, CoversNormsAcrossHeads) {
  AttentionSpec spec = example(AttentionSpec());
  std::tie(spec.query_norm, spec.key_norm, spec.norms_span_heads) =
      std::tuple("q_norm", "k_norm", true);
  expect_agreement_in_each_setting(spec);
}

TEST(AttentionCost, CoversLatentAttention) {
  AttentionSpec spec = example(AttentionSpec());
  spec.input_modules = {"q_b_proj", "kv_b_proj"};
  spec.inputs = AttentionSpec::Inputs::kLatent;
  spec.latent = {"q_a_proj", "q_a_norm", "kv_a_proj", "kv_a_norm", 1e-6, 768, 512, 128, 64, 128};
  std::tie(spec.kv_heads, spec.head_size) = std::tuple(spec.heads, 192);
  expect_agreement_in_each_setting(spec);
}

TEST(MoeCost, CoversSigmoidRoutingAndExpertsWithoutAGate) {
  MoeSpec spec = example(MoeSpec());
  spec.gated = false;
  spec.sigmoid = {4, 2, 2.5};
  expect_agreement_in_each_setting(spec);
}

// At this length cuDNN's padding is the most, and blockwise attention pads its keys too.
TEST(AttentionCost, CoversEachKernelsMemory) {
  for (const int64_t kv_heads : {4, 16}) {
    for (const float softcap : {0.0F, 50.0F}) {
      SCOPED_TRACE(formatted("{} key-value heads, soft-capping at {}", kv_heads, softcap));
      AttentionSpec spec = example(AttentionSpec());
      spec.kv_heads = kv_heads;
      spec.scores.softcap = softcap;
      Bench bench(spec, {.tokens = 8193, .cudnn = {.shortest = 2048, .longest = 8193}}, *two_ranks);
      expect_agreement_in_memory(bench.planned(), bench.measured());
    }
  }
}

// The plan is for a round at its limit, which is half as much again as even routing brings.
TEST(MoeCost, CoversExpertParallelism) {
  for (const bool lora : {false, true}) {
    Bench bench(example(MoeSpec()), {.lora = lora, .grid = {.experts = 2}}, *two_ranks);
    const Cost planned = bench.planned();
    const Cost measured = bench.measured();
    const auto saved = static_cast<double>(measured.saved_bytes);
    const auto scratch = static_cast<double>(measured.scratch_bytes);
    const auto sent = static_cast<double>(measured.all_reduces.backward_bytes);
    EXPECT_THAT(planned.saved_bytes, is_between(saved, 1.55 * saved));
    EXPECT_THAT(planned.scratch_bytes, is_between(scratch, 3 * scratch));
    EXPECT_THAT(planned.expert_exchanges.backward_bytes, is_between(0.9 * sent, sent));
  }
}

int run_tests(int rank, const Address& store) {
  Membership membership{rank, 2, rank, 2, store};
  membership.launcher_serves_store = true;
  Job job(membership);
  two_ranks = &job;
  return RUN_ALL_TESTS();
}

}  // namespace
}  // namespace zerotrain

// As in a real run, each GPU has a process of its own.
int main(int argc, char** argv) try {
  using zerotrain::Store;
  testing::InitGoogleTest(&argc, argv);
  if (argc > 1) return zerotrain::run_tests(1, {"127.0.0.1", std::stoi(argv[1])});
  const Store server = Store::serve({"127.0.0.1", 0});
  const std::string port = std::to_string(server.address().port);
  const pid_t second = fork();
  if (second == 0)
    _exit(execl("/proc/self/exe", argv[0], "--gtest_brief=1", port.c_str(), nullptr));
  const int failed = zerotrain::run_tests(0, server.address());
  int status = 0;
  waitpid(second, &status, 0);
  return failed != 0 || status != 0 ? 1 : 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
