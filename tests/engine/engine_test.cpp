#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <torch/optim/adamw.h>

#include "engine/engine_core.h"
#include "kernels/ops.h"
#include "models/families/layers.h"
#include "models/initial_weights.h"
#include "models/language_model.h"
#include "models/token_batch.h"
#include "tests/support/ranks.h"
#include "tests/support/toy_model.h"

namespace zerotrain {
namespace {

using test::on_ranks;
using NamedTensors = std::map<std::string, at::Tensor>;

constexpr int kSteps = 10;
constexpr double kClip = 0.2;
constexpr OptimizerOptions kOptimizer{.learning_rate = 0.01, .weight_decay = 0.1, .epsilon = 1e-6};

std::vector<Pass> as_passes(std::span<const Batch> micro_batches) {
  std::vector<Pass> passes(micro_batches.size());
  std::ranges::transform(micro_batches, passes.begin(),
                         [](const Batch& batch) { return Pass{batch}; });
  return passes;
}

struct Trajectory {
  std::vector<double> losses;
  std::vector<double> norms;
  NamedTensors weights;
};

SliceSource initial_source(const Model& model) {
  return std::bind_front(&InitialWeights::read, InitialWeights(model, 1));
}

NamedTensors initial_weights(const Model& model) {
  NamedTensors weights;
  for (const TensorSpec& tensor : tensors_of(model)) {
    weights[tensor.name] = at::zeros(tensor.shape);
    initial_source(model)(Slice::whole(tensor.name, tensor.shape), DType::kFp32,
                          weights[tensor.name].data_ptr());
  }
  return weights;
}

// Part `part` of `parts` of a step's samples. Step 3 has fewer samples than ranks.
Batch toy_batch(int step, int part = 0, int parts = 1) {
  const at::Tensor all =
      at::randn({2, step == 3 ? 2 : 17, test::kToyFeatures}, at::detail::createCPUGenerator(step));
  const Range rows = even_share(all.size(1), parts, part);
  return {{all[0].slice(0, rows.begin, rows.end)}, {all[1].slice(0, rows.begin, rows.end)}};
}

// Trains the model with plain LibTorch: one graph, one process, torch::optim::AdamW.
Trajectory train_plainly(const Model& model) {
  Trajectory result{.weights = initial_weights(model)};
  Tensors trained;
  for (const TensorSpec& tensor : tensors_of(model)) {
    if (!tensor.trainable) continue;
    trained.push_back(result.weights[tensor.name].requires_grad_());
    trained.back().mutable_grad() = at::zeros(tensor.shape);
  }
  torch::optim::AdamW optimizer(trained, torch::optim::AdamWOptions(kOptimizer.learning_rate)
                                             .eps(kOptimizer.epsilon)
                                             .weight_decay(kOptimizer.weight_decay));
  Job job;
  const std::unique_ptr<Device> device = make_cpu_device();
  Mesh mesh(job, *device);
  const Kernels kernels = reference_kernels();
  const auto context =
      std::make_shared<EngineContext>(EngineContext{.kernels = kernels, .mesh = mesh});
  for (int step = 0; step < kSteps; ++step) {
    const Batch batch = toy_batch(step);
    Tensors values = batch.inputs;
    for (const auto& block : model) {
      Tensors weights;
      for (const Parameter& parameter : block->parameters())
        weights.push_back(result.weights[parameter.name]);
      values = block->forward(weights, values, {batch, true, context});
    }
    const at::Tensor loss = values[0] / batch.inputs[0].size(0);
    optimizer.zero_grad(/*set_to_none=*/false);
    loss.backward();
    double squares = 0;
    for (const at::Tensor& weight : trained) squares += weight.grad().square().sum().item<double>();
    EXPECT_GT(std::sqrt(squares), kClip);
    for (const at::Tensor& weight : trained)
      weight.grad().mul_(kClip / (std::sqrt(squares) + 1e-6));
    optimizer.step();
    result.losses.push_back(loss.item<double>());
    result.norms.push_back(std::sqrt(squares));
  }
  return result;
}

class EngineTest : public testing::TestWithParam<std::tuple<int, int, int, Memory>> {};

TEST_P(EngineTest, TrainsAnyBlocksAsPlainLibTorchDoesUnderStress) {
  const auto [stage, ranks, accumulation, memory] = GetParam();
  const Place place{memory, true, testing::TempDir()};
  const bool stashes = memory != Memory::kDevice && ranks < 3;
  const Model model = test::toy_model();
  Trajectory ours{.weights = initial_weights(model)};
  for (const TensorSpec& tensor : tensors_of(model)) {
    if (tensor.trainable) ours.weights[tensor.name].fill_(NAN);
  }

  on_ranks(ranks, [&, stage = stage, ranks = ranks, accumulation = accumulation](Job& job) {
    Log log;
    const std::unique_ptr<Device> device = make_cpu_device(job.rank());
    EngineCore engine(job, *device, std::make_shared<Mesh>(job, *device), model,
                      {.zero = {.stage = stage,
                                .bucket_size = 500,
                                .optimizer_place = place,
                                .weights_place = place},
                       .recompute = stashes      ? Recompute::kBlockFromHost
                                    : ranks == 3 ? Recompute::kBlock
                                                 : Recompute::kNone,
                       .optimizer = kOptimizer,
                       .max_gradient_norm = kClip},
                      log);
    engine.load(StateKind::kWeights, initial_source(model));
    for (int step = 0; step < kSteps; ++step) {
      std::vector<Batch> micro_batches(accumulation);
      for (int i = 0; i < accumulation; ++i)
        micro_batches[i] = toy_batch(step, i * ranks + job.rank(), accumulation * ranks);
      const StepResult result =
          engine.step(as_passes(micro_batches), toy_batch(step).inputs[0].size(0));
      if (job.rank() != 0) continue;
      ours.losses.push_back(result.loss);
      ours.norms.push_back(result.gradient_norm);
    }
    drain_shards(
        engine.unique_shards(StateKind::kWeights),
        [&](const Slice& slice, DType dtype, const void* data) {
          convert(data, dtype, ours.weights.at(slice.tensor).data_ptr<float>() + slice.range.begin,
                  DType::kFp32, slice.size());
        },
        engine.memory_tracker());
  });

  const Trajectory plain = train_plainly(model);
  ASSERT_EQ(ours.losses.size(), kSteps);
  for (int step = 0; step < kSteps; ++step) {
    EXPECT_NEAR(ours.losses[step] / plain.losses[step], 1, 1e-4);
    EXPECT_NEAR(ours.norms[step] / plain.norms[step], 1, 1e-4);
  }
  for (const auto& [name, start] : initial_weights(model)) {
    const at::Tensor& end = plain.weights.at(name);
    EXPECT_LE((ours.weights[name] - end).norm().item<double>(),
              0.01 * (end - start).norm().item<double>())
        << name;
  }
}

INSTANTIATE_TEST_SUITE_P(StagesRanksAccumulation, EngineTest,
                         testing::Combine(testing::Range(0, 4), testing::Range(1, 5),
                                          testing::Values(1, 3),
                                          testing::Values(Memory::kDevice, Memory::kHost)));

Architecture decoder(int64_t heads, int64_t kv_heads, int64_t layers = 2) {
  Architecture model = read_architecture("fixtures/checkpoint-v1/model/config.json");
  auto& attention = std::get<AttentionSpec>(mixer_of(model.layers[0]).kind);
  attention.heads = heads;
  attention.kv_heads = kv_heads;
  model.layers.assign(layers, LayerSpec(model.layers[0]));
  return model;
}

// An engine with its device, which trains on a batch that depends on the step.
class LanguageModelRun {
 public:
  LanguageModelRun(Job& job, const Architecture& architecture, int tensor_size,
                   const ZeroOptions& zero)
      : model_(build_language_model(
            architecture, {MeshPosition::of(job.rank(), job.size(), {tensor_size}), {.grain = 1}})),
        engine_(job, *device_, std::make_shared<Mesh>(job, *device_, MeshOptions{{tensor_size}}),
                model_, {.zero = zero, .optimizer = kOptimizer}, log_) {
    engine_.load(StateKind::kWeights, initial_source(model_));
  }

  StepResult step() {
    const auto step = static_cast<int32_t>(engine_.progress().step);
    const std::vector<int32_t> tokens = {1, step, 7, 3 + step, 12, 5};
    const std::array sequences = {Sequence{tokens, tokens}};
    const Batch batch = training_batch(
        std::span(sequences).first(engine_.mesh().position().samples.rank == 0 ? 1 : 0));
    return engine_.step(as_passes({&batch, 1}), 5);
  }

  EngineCore& engine() { return engine_; }

 private:
  Log log_;
  std::unique_ptr<Device> device_ = make_cpu_device(5);
  Model model_;
  EngineCore engine_;
};

// Catches head counts or a plan kept anywhere but in the model.
TEST(EngineCore, TwoModelsWithDifferentHeadsAndTensorSizesInterleave) {
  const std::array architectures = {decoder(9, 3), decoder(4, 1)};
  std::array<std::vector<double>, 2> alone;
  for (size_t i = 0; i < 2; ++i) {
    Job job;
    LanguageModelRun run(job, architectures[i], 1, {});
    for (int step = 0; step < 4; ++step) alone[i].push_back(run.step().gradient_norm);
  }
  on_ranks(4, [&](Job& job) {
    LanguageModelRun first(job, architectures[0], 2, {.stage = 3});
    LanguageModelRun second(job, architectures[1], 4, {.stage = 1});
    for (int step = 0; step < 4; ++step) {
      EXPECT_NEAR(first.step().gradient_norm / alone[0][step], 1, 1e-4);
      EXPECT_NEAR(second.step().gradient_norm / alone[1][step], 1, 1e-4);
    }
  });
}

// The expected bytes per parameter are the ZeRO paper's, for 16-bit weights and gradients on 4
// ranks.
TEST(EngineCore, EachStageShardsWhatItShouldAndALargeBucketCostsNothing) {
  Architecture architecture = decoder(8, 8, 60);
  architecture.hidden_size = 64;
  for (MlpSpec& mlp : all<MlpSpec>(architecture)) mlp.intermediate_size = 64;
  double parameters = 0;
  for (const TensorSpec& tensor : tensors_of(build_language_model(architecture))) {
    parameters += static_cast<double>(element_count(tensor.shape));
  }
  const std::array expected = {16.0, 4 + 12.0 / 4, 2 + 14.0 / 4, 16.0 / 4};
  for (int stage = 0; stage < 4; ++stage) {
    on_ranks(4, [&](Job& job) {
      LanguageModelRun run(job, architecture, 1,
                           {stage, 500'000'000, DType::kBf16, DType::kFp32, DType::kBf16});
      EXPECT_NEAR(
          static_cast<double>(run.engine().memory_tracker().peak_device_bytes()) / parameters,
          expected[stage], 0.35);
    });
  }
}

}  // namespace
}  // namespace zerotrain
