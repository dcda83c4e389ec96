// Holds each kind of sublayer's Cost to what it takes on simulated GPUs. Run it under
// `simulated_gpu --gpus 2 --no-values`.
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "engine/kernel_choice.h"
#include "kernels/autograd.h"
#include "models/sublayers/sublayer.h"
#include "tests/simulator/machine.h"
#include "tests/support/ranks.h"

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

DeltaNetSpec example(const DeltaNetSpec& /*spec*/) { return {"linear_attn", {8, 16, 128, 128}, 4}; }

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
  int tensor_size = 1;
};

constexpr std::array kSettings = {Setting{"full"}, Setting{"LoRA", true},
                                  Setting{"recomputing elementwise", false, true},
                                  Setting{"tensor-parallel", false, false, 2}};

// One sublayer on one GPU, with its weights and their gradients.
class Bench {
 public:
  Bench(const SublayerKind& kind, const Setting& setting, Job& job)
      : gpu_(job.rank()),
        device_(make_cuda_device(gpu_, job.cancellation())),
        mesh_(job, *device_, {.tensor_size = setting.tensor_size}),
        kernels_(choose_kernels({.zero = {.dtype = DType::kBf16}, .attention = {.head_size = 128}},
                                *device_, job, log_)),
        engine_{.kernels = kernels_,
                .tensor_group = mesh_.tensor(),
                .recompute_elementwise = setting.recompute_elementwise} {
    Architecture model;
    model.hidden_size = kHiddenSize;
    model.layers.resize(1);
    TensorParallelPlan plan({.rank = job.rank(), .size = setting.tensor_size});
    TuningPlan tuning({.lora = setting.lora ? std::optional(LoraOptions()) : std::nullopt});
    const Blueprint blueprint{model, plan, tuning};
    ParameterList parameters;
    sublayer_ = std::visit(
        [&](const auto& spec) { return make_sublayer(spec, {blueprint, parameters, 0}); }, kind);
    for (const Parameter& parameter : parameters.all()) {
      weights_.push_back(zeros(parameter.shape).requires_grad_(parameter.trainable));
      if (parameter.trainable) weights_.back().mutable_grad() = zeros(parameter.shape);
    }
  }

  Cost planned() const {
    return sublayer_->cost({kTokens, 2, /*gpu=*/true, engine_.recompute_elementwise});
  }

  Cost measured() {
    const at::Tensor hidden = zeros({kTokens, kHiddenSize}).requires_grad_();
    const at::Tensor d_out = zeros({kTokens, kHiddenSize});
    run_backward({forward(hidden, nullptr)}, {d_out});  // cuBLAS takes its workspace once
    hidden.mutable_grad().reset();

    Cost cost;
    const int64_t before = allocated().current;
    const int64_t flops_before = count(simulator::Count::kGemmFlops);
    const int64_t sent_before = count(simulator::Count::kCollectiveBytes);
    const at::Tensor out = forward(hidden, nullptr);
    const int64_t sent_in_forward = count(simulator::Count::kCollectiveBytes);
    cost.saved_bytes = allocated().current - before - kHiddenBytes;
    const int64_t after_forward = allocated().current;
    c10::cuda::CUDACachingAllocator::resetPeakStats(static_cast<c10::DeviceIndex>(gpu_));
    run_backward({out}, {d_out});
    cost.scratch_bytes = allocated().peak - after_forward;
    cost.flops = count(simulator::Count::kGemmFlops) - flops_before;
    cost.all_reduces = {sent_in_forward - sent_before,
                        count(simulator::Count::kCollectiveBytes) - sent_in_forward};

    const c10::NoGradGuard no_gradients;
    Tensors cache;
    const int64_t without_cache = allocated().current;
    forward(hidden, &cache);
    cost.cache_bytes = allocated().current - without_cache;
    return cost;
  }

 private:
  at::Tensor zeros(const Shape& shape) const {
    return at::zeros(shape, at::dtype(at::kBFloat16).device(device_->aten()));
  }

  // The copy stands for the input norm's result.
  at::Tensor forward(const at::Tensor& hidden, Tensors* cache) const {
    const std::vector<int32_t> tokens(kTokens);
    Batch batch = training_batch(std::array{Sequence{tokens, {}}});
    for (at::Tensor& input : batch.inputs) input = sent_to(device_->aten(), input);
    ProjectionInput normalized{hidden.clone()};
    if (engine_.recompute_elementwise) normalized.rebuild = [=] { return hidden.detach().clone(); };
    Residual shared{.embedded = hidden};
    return (*sublayer_)(weights_, {normalized, hidden, shared, cache},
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
  Log log_;
  std::unique_ptr<Device> device_;
  Mesh mesh_;
  Kernels kernels_;
  EngineContext engine_;
  std::unique_ptr<Sublayer> sublayer_;
  Tensors weights_;
};

void expect_between(const char* what, int64_t planned, double least, double most) {
  std::cout << "  " << what << ": " << planned << " in " << least << " " << most << "\n";
  EXPECT_GE(static_cast<double>(planned), least) << what;
  EXPECT_LE(static_cast<double>(planned), most) << what;
}

void expect_agreement(const Cost& planned, const Cost& measured) {
  const auto near = [](const char* what, int64_t ours, int64_t theirs, double below, double above) {
    expect_between(what, ours, below * static_cast<double>(theirs),
                   above * static_cast<double>(theirs));
  };
  near("saved bytes", planned.saved_bytes, measured.saved_bytes, 1, 1);
  near("scratch", planned.scratch_bytes, measured.scratch_bytes, 1, 1);
  near("cache bytes", planned.cache_bytes, measured.cache_bytes, 1, 1);
  near("FLOPs", planned.flops, measured.flops, 1, 1);
  EXPECT_EQ(planned.all_reduces.forward_bytes, measured.all_reduces.forward_bytes);
  EXPECT_EQ(planned.all_reduces.backward_bytes, measured.all_reduces.backward_bytes);
}

template <class Spec>
class SublayerCost : public testing::Test {};

template <class... Specs>
testing::Types<Specs...> types_of(const std::variant<Specs...>& kind);
TYPED_TEST_SUITE(SublayerCost, decltype(types_of(SublayerKind())));

TYPED_TEST(SublayerCost, IsWhatTheSimulatorMeasures) {
  for (const Setting& setting : kSettings) {
    test::on_ranks(setting.tensor_size, [&](Job& job) {
      SCOPED_TRACE(setting.name);
      Bench bench(example(TypeParam()), setting, job);
      const Cost measured = bench.measured();
      if (job.rank() == 0) std::cout << setting.name << "\n";
      if (job.rank() == 0) expect_agreement(bench.planned(), measured);
    });
  }
}

}  // namespace
}  // namespace zerotrain
