// Tests the public Engine through the public headers alone.
#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <malloc.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include <fstream>
#include <thread>

#include "tests/support/toy_model.h"
#include "zerotrain/zerotrain.h"

namespace zerotrain {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
namespace fs = std::filesystem;

constexpr const char* kModel = "fixtures/checkpoint-v1-inputs";

Settings on_cpu() {
  return Settings().flag("device", "cpu").flag("dtype", "fp32").flag("threads", 1).flag("lr", 0.01);
}

// The ranks are threads, and meet through a store that is not zerotrain's.
void on_ranks(int ranks, const std::function<void(World&)>& body) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        World world = World::from_store(store, rank, ranks);
        body(world);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }
}

Batch points(int number) {
  const at::Tensor x =
      (at::arange(4 * test::kToyFeatures) + 100 * number).sin().view({4, -1}) * 1.3;
  return {.inputs = {x}, .targets = {x.flip(1)}};
}

// Computes the loss with the blocks as one graph, under plain autograd.
at::Tensor plain_loss(const Model& model, const std::map<std::string, at::Tensor>& weights,
                      const Batch& batch) {
  Tensors values = batch.inputs;
  for (const auto& block : model) {
    Tensors own;
    for (const Parameter& parameter : block->parameters())
      own.push_back(weights.at(parameter.name));
    values = dynamic_cast<const test::FunctionBlock&>(*block).call(own, values, batch);
  }
  return values[0];
}

struct Folder {
  fs::path path = fs::path(testing::TempDir()) / formatted("zerotrain-api-{}", getpid());
  ~Folder() { fs::remove_all(path); }
};

class StageTest : public testing::TestWithParam<std::tuple<int, const char*>> {
 protected:
  static Settings settings() {
    const auto [stage, offload] = GetParam();
    return on_cpu()
        .set("zero_optimization.stage", stage)
        .set("zero_optimization.offload_optimizer.device", offload);
  }
};

TEST_P(StageTest, GradientsAreThoseOfTheMeanOfCustomLosses) {
  on_ranks(2, [](World& world) {
    const Model model = test::toy_model();
    Engine engine(world, model, settings().flag("grad-accum", 2));
    std::map<std::string, at::Tensor> weights;
    for (const auto& [name, shape] : engine.shapes())
      weights[name] = engine.parameter(name).requires_grad_();
    at::Tensor mean = at::zeros({});
    for (int number = 0; number < 4; ++number)
      mean = mean + plain_loss(model, weights, points(number)).sqrt() / 4;
    mean.backward();

    engine.backward(engine.forward(points(world.rank()))[0].sqrt());
    EXPECT_FALSE(engine.step());
    engine.backward(engine.forward(points(2 + world.rank()))[0].sqrt());
    for (const char* name : {"tied", "up", "rare", "scale"})
      EXPECT_TRUE(at::allclose(engine.gradient(name), weights[name].grad(), 1e-4, 1e-6)) << name;
    EXPECT_FALSE(engine.gradient("unused").any().item<bool>());
    EXPECT_NEAR(engine.step().value_or(StepResult()).loss, mean.item<double>(), 1e-5);
    EXPECT_FALSE(at::equal(engine.parameter("tied"), weights["tied"]));
    EXPECT_TRUE(at::equal(engine.parameter("frozen"), weights["frozen"]));
  });
}

TEST_P(StageTest, ACheckpointResumesOnAnotherLayout) {
  const Folder folder;
  at::Tensor expected;
  on_ranks(2, [&](World& world) {
    Engine engine(world, test::toy_model(), settings().flag("seed", 5));
    engine.train(std::vector{points(world.rank())}, 4);
    engine.save(folder.path);
    engine.train(std::vector{points(2 + world.rank())}, 4);
    const at::Tensor tied = engine.parameter("tied");
    if (world.rank() == 0) expected = tied;
  });
  World alone = World::from_environment();
  Engine engine(alone, test::toy_model(), on_cpu());
  engine.load(folder.path);
  EXPECT_EQ(engine.train(std::vector{points(2), points(3)}, 8).step, 2);
  EXPECT_TRUE(at::allclose(engine.parameter("tied"), expected, 1e-4, 1e-5));
}

// The config announces one micro-batch, so the engine starts without accumulation buffers.
TEST_P(StageTest, TrainAccumulatesManyMicroBatchesExactly) {
  on_ranks(2, [&](World& world) {
    const auto norm_with = [&](int repeats) {
      Engine engine(world, test::toy_model(), settings().flag("dtype", "bf16").flag("lr", 0));
      engine.train(std::vector{points(world.rank())}, 4);
      return engine.train(std::vector(repeats, points(world.rank())), 4 * int64_t{repeats})
          .gradient_norm;
    };
    EXPECT_NEAR(norm_with(1024) / norm_with(1), 1, 1e-5);
  });
}

INSTANTIATE_TEST_SUITE_P(Api, StageTest,
                         testing::Combine(testing::Range(0, 4), testing::Values("none", "cpu")));

// The head computes the first loss's gradient in forward, and autograd the second's from the
// logits.
TEST(Engine, BuiltInLossEqualsLossFromLogitsUnderTensorParallelism) {
  on_ranks(2, [](World& world) {
    const std::vector<int32_t> ids = {3, 1, 4, 1, 5, 9, 2, 6};
    const std::array sequence = {Sequence{ids, ids}};
    const at::Tensor next = at::tensor(at::ArrayRef(ids).slice(1)).to(at::kLong);
    Engine tensor_parallel(world,
                           on_cpu().flag("model", kModel).set("tensor_parallel.autotp_size", 2));
    Engine sharded(world, on_cpu().flag("model", kModel));
    tensor_parallel.backward(
        at::cross_entropy_loss(tensor_parallel.forward(logits_batch(sequence))[0], next));
    sharded.backward(sharded.forward(training_batch(sequence))[0] / 7);
    for (const auto& [name, shape] : tensor_parallel.shapes())
      EXPECT_TRUE(at::allclose(tensor_parallel.gradient(name), sharded.gradient(name), 1e-3, 1e-6))
          << name;
    const double loss = tensor_parallel.step().value_or(StepResult()).loss;
    Engine frozen(world, on_cpu().flag("model", kModel), Mode::kFrozen);
    EXPECT_NEAR(frozen.evaluate(std::vector{training_batch(sequence)}, 7), loss, 1e-5);
  });
}

// Trains a step, and returns the answers of all replicas, which divide three prompts among them.
std::vector<std::vector<int32_t>> answers_after_a_step(int ranks, const Settings& settings) {
  const std::vector<std::vector<int32_t>> prompts = {{3, 1, 4}, {1}, {5, 9, 2, 6}};
  std::vector<std::vector<int32_t>> all(2 * prompts.size());
  on_ranks(ranks, [&](World& world) {
    Engine engine(world, settings);
    const auto train = [&] {
      engine.train(std::array{training_batch(std::array{Sequence{prompts[2], prompts[2]}})}, 3);
    };
    train();
    const size_t first = prompts.size() * engine.replica() / engine.replicas();
    const size_t end = prompts.size() * (engine.replica() + 1) / engine.replicas();
    const std::vector<Completion> answers =
        engine.generate(std::span(prompts).subspan(first, end - first),
                        {.max_new_tokens = 6, .num_generations = 2});
    ASSERT_EQ(answers.size(), 2 * (end - first));
    std::vector<std::vector<int32_t>> tokens;
    std::vector<std::vector<int32_t>> labels;
    std::vector<float> logprobs;
    std::vector<Sequence> sequences;
    for (size_t i = 0; i < answers.size(); ++i) {
      tokens.push_back(prompts[first + i / 2]);
      labels.emplace_back(tokens.back().size(), kIgnoredLabel);
      for (auto* ids : {&tokens.back(), &labels.back()})
        ids->insert(ids->end(), answers[i].ids.begin(), answers[i].ids.end());
      logprobs.insert(logprobs.end(), answers[i].logprobs.begin(), answers[i].logprobs.end());
      sequences.push_back({tokens.back(), labels.back()});
      if (world.rank() == engine.replica() * ranks / engine.replicas())
        all[2 * first + i] = answers[i].ids;
    }
    EXPECT_TRUE(at::allclose(engine.infer(log_probability_batch(sequences))[0],
                             at::tensor(at::ArrayRef(logprobs)), 1e-4));
    train();
  });
  return all;
}

TEST(Engine, GeneratesTheSameFromItsCurrentWeightsOnEveryLayout) {
  const Settings plain = on_cpu().flag("model", kModel).flag("no-dropout");
  const auto expected = answers_after_a_step(1, plain);
  EXPECT_NE(expected[0], expected[1]);
  EXPECT_EQ(answers_after_a_step(4, Settings(plain).flag("shard-size", 2)), expected);
  EXPECT_EQ(answers_after_a_step(4, Settings(plain).set("tensor_parallel.autotp_size", 2)),
            expected);
  EXPECT_EQ(answers_after_a_step(2, Settings(plain)
                                        .flag("stage", 1)
                                        .set("zero_optimization.offload_optimizer.device", "cpu")),
            expected);
}

TEST(Engine, MergesMicroBatchesIntoAsManyPassesOnEveryRank) {
  on_ranks(2, [](World& world) {
    const std::vector<int32_t> ids = {3, 1, 4, 1, 5, 9, 2, 6};
    const auto step_with = [&](const Settings& settings) {
      Engine engine(world, Settings(settings).flag("model", kModel));
      const auto tokens = std::span(ids).first(engine.replica() == 0 ? 8 : 2);
      const std::vector batches(6, training_batch(std::array{Sequence{tokens, tokens}}));
      return engine.train(batches, 6 * (std::ssize(tokens) - 1));
    };
    const StepResult given = step_with(on_cpu().flag("pass-tokens", 0));
    EXPECT_EQ(given.passes, 6);
    for (const auto& [settings, passes] :
         {std::pair<Settings, int64_t>(on_cpu(), 1),
          {on_cpu().flag("pass-tokens", 16), 3},
          {on_cpu().flag("recompute").flag("pass-tokens", 24).flag("tile-tokens", 8), 2}}) {
      const StepResult merged = step_with(settings);
      EXPECT_EQ(merged.passes, passes);
      EXPECT_NEAR(merged.loss, given.loss, 1e-5);
      EXPECT_NEAR(merged.gradient_norm, given.gradient_norm, 1e-5 * given.gradient_norm);
    }
  });
}

TEST(Engine, DropoutDrawsTheSameWhenABlockRunsAgain) {
  World world = World::from_environment();
  const auto make = [] { return torch::nn::Linear(64, 64); };
  const auto dropped = [](auto& linear, const Tensors& x, const Batch& /*batch*/) {
    return Tensors{at::dropout(linear.forward(x[0]), 0.5, linear.is_training())};
  };
  Engine engine(world, {wrap("first", make, dropped), wrap("last", make, dropped)},
                on_cpu().flag("recompute"));
  const Batch batch{.inputs = {at::ones({1, 64})}};
  const at::Tensor out = engine.forward(batch)[0];
  engine.backward(out.sum());
  EXPECT_TRUE(at::equal(engine.gradient("last.bias"), out[0].ne(0) * 2.0));
  // The inputs that the last block saw are the outputs that the first kept.
  EXPECT_TRUE(
      at::equal(engine.gradient("last.weight").any(0), engine.gradient("first.bias").ne(0)));
  EXPECT_TRUE(engine.infer(batch)[0].all().item<bool>());
}

// A policy and its reference model share blocks like this. Catches a module that holds only one
// engine's weights at a time.
TEST(Engine, TwoEnginesShareModuleBlocks) {
  World world = World::from_environment();
  const auto make = [] { return torch::nn::Linear(test::kToyFeatures, test::kToyFeatures); };
  const Model model = {wrap("first", make), wrap("middle", make), wrap("last", make)};
  Engine policy(world, model, on_cpu());
  Engine reference(world, model, on_cpu().flag("seed", 1), Mode::kFrozen);
  const at::Tensor out = policy.forward(points(0))[0];
  reference.infer(points(0));
  policy.backward(out.sum());
  const at::Tensor expected =
      4 * policy.parameter("last.weight").sum(0).matmul(policy.parameter("middle.weight"));
  EXPECT_TRUE(at::allclose(policy.gradient("first.bias"), expected, 1e-4, 1e-6));
}

TEST(Engine, MisuseIsNamed) {
  World world = World::from_environment();
  const auto refused = [](const char* words) {
    return ThrowsMessage<InputError>(HasSubstr(words));
  };
  EXPECT_THAT([&] { Engine(world, test::toy_model(), on_cpu().flag("max_step", 1)); },
              refused("max-steps"));
  EXPECT_THAT(
      [&] { Engine(world, test::toy_model(), on_cpu().set("scheduler.type", "WarmupDecayLR")); },
      refused("total_num_steps"));
  Engine engine(world, test::toy_model(), on_cpu());
  EXPECT_THAT([&] { engine.gradient("up"); }, refused("backward"));
  EXPECT_THAT([&] { engine.parameter("dawn"); }, refused("down"));
  engine.forward(points(0));
  EXPECT_THAT([&] { engine.forward(points(1)); }, refused("twice"));
  Engine normed(world, {wrap("norm", [] { return torch::nn::BatchNorm1d(test::kToyFeatures); })},
                on_cpu());
  EXPECT_THAT([&] { normed.forward(points(0)); }, refused("BatchNorm"));
}

TEST(Engine, FiftyEnginesLeakNoMemoryThreadOrDescriptor) {
  // Without this, LibTorch would still be filling its record of the last 2,000 Gloo collectives.
  setenv("TORCH_FR_BUFFER_SIZE", "0", 1);
  const auto count = [](const char* folder) {
    return std::distance(fs::directory_iterator(folder), {});
  };
  const auto allocated = [] {
    return static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd);
  };
  const auto mapped = [] {
    std::ifstream maps("/proc/self/maps");
    return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
  };
  on_ranks(2, [&](World& world) {
    const auto after = [&](int engines) {
      for (int i = 0; i < engines; ++i) {
        Settings settings = on_cpu()
                                .flag("backend", i % 5 == 0 ? "gloo" : "shm")
                                .set("zero_optimization.offload_optimizer.device", "cpu");
        Engine(world, test::toy_model(), settings).train(std::vector{points(i)}, 4);
      }
      world.barrier();
      const std::array measures = {count("/proc/self/task"), count("/proc/self/fd"), allocated(),
                                   mapped()};
      world.barrier();
      return measures;
    };
    const auto before = after(5);
    const auto later = after(50);
    EXPECT_EQ(later[0], before[0]);
    EXPECT_NEAR(later[1], before[1], 1);  // the other rank may be counting, too
    EXPECT_LT(later[2] - before[2], 50 * 2048);
    EXPECT_LT(later[3] - before[3], 25);
  });
}

TEST(Engine, IsRefusedIfItsStateWillNotFit) {
  on_ranks(2, [](World& world) {
    for (const Mode mode : {Mode::kTraining, Mode::kFrozen}) {
      for (const Model& blocks : {test::toy_model(), Model()}) {
        Settings settings = on_cpu().flag("gpu-memory", "1MiB");
        if (blocks.empty()) settings.flag("model", kModel);
        EXPECT_THAT([&] { Engine(world, blocks, settings, mode); },
                    ThrowsMessage<CapacityError>(HasSubstr("will not fit")));
        EXPECT_EQ(Engine(world, blocks, settings.flag("no-fit-check"), mode).steps_done(), 0);
      }
    }
  });
}

}  // namespace
}  // namespace zerotrain
