#include <fstream>

#include "runtime/config/decide.h"
#include "tests/support/errors.h"

namespace zerotrain {
namespace {

using test::is_refused_with;
using testing::AllOf;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::IsEmpty;

using Flags = decltype(Settings::flags);

class ConfigTest : public testing::Test {
 protected:
  RunConfig load(const std::string& text, const Flags& flags = {},
                 const std::vector<std::string>& assignments = {}) {
    const Path file = Path(testing::TempDir()) / formatted("zerotrain-config-{}.json", getpid());
    std::ofstream(file) << text;
    const auto tidy = [](const Path* path) { remove(*path); };
    const std::unique_ptr<const Path, decltype(tidy)> remover(&file, tidy);
    return {{file, "", flags, assignments}, log_};
  }

  BatchShape batch(const std::string& text, int ranks, const Flags& flags = {}) {
    RunConfig config = load(text, flags);
    return decide_batch(config, {.samples = {.size = ranks}}, log_);
  }

  EngineOptions options(const std::string& text, const Flags& flags = {},
                        const std::vector<std::string>& assignments = {}) {
    RunConfig config = load(text, flags, assignments);
    const DType dtype = decide_precision(config, make_cpu_device()->kind(), log_);
    EngineOptions result{.optimizer = decide_optimizer(config),
                         .schedule = decide_schedule(config, /*total_steps=*/50, log_),
                         .max_gradient_norm = *config.gradient_clipping};
    result.zero =
        decide_zero(config, dtype, MeshPosition(), /*hidden_size=*/100, result.optimizer, log_);
    resolved_ = config.record();
    return result;
  }

  test::RecordingLog log_;
  Json resolved_;
};

TEST_F(ConfigTest, TheMissingBatchNumbersAreDerived) {
  EXPECT_THAT(batch("{}", 2), FieldsAre(1, 1, 2));
  EXPECT_THAT(batch(R"({"train_batch_size": 24})", 2), FieldsAre(12, 1, 2));
  EXPECT_THAT(batch(R"({"train_batch_size": 24, "gradient_accumulation_steps": 3})", 2),
              FieldsAre(4, 3, 2));
  EXPECT_THAT(
      batch(
          R"({"train_batch_size": "24", "train_micro_batch_size_per_gpu": 2.0, "gradient_accumulation_steps": "auto"})",
          2),
      FieldsAre(2, 6, 2));
  EXPECT_THAT([&] { batch(R"({"train_batch_size": 7})", 2); },
              is_refused_with("train_batch_size", "6 or 8"));
  EXPECT_THAT([&] { batch(R"({"gradient_accumulation_steps": 1.5})", 2); },
              is_refused_with("1.5", "whole"));
}

TEST_F(ConfigTest, AFlagFillsAutoSilentlyAndBeatsAValueWithANote) {
  EXPECT_THAT(batch(R"({"train_micro_batch_size_per_gpu": "auto"})", 1, {{"micro-batch", {"4"}}}),
              FieldsAre(4, 1, 1));
  EXPECT_THAT(batch(R"({"zerotrain": {"grad-accum": 5}})", 1), FieldsAre(1, 5, 1));
  EXPECT_THAT(log_.notes, IsEmpty());
  EXPECT_THAT(
      batch(
          R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2})",
          2, {{"micro-batch", {"3"}}}),
      FieldsAre(3, 2, 2));
  EXPECT_THAT(log_.notes, ElementsAre(HasSubstr("train_micro_batch_size_per_gpu"),
                                      HasSubstr("train_batch_size to 12")));
}

TEST_F(ConfigTest, TheLearningRateFlagReachesTheScheduler) {
  const EngineOptions read = options(
      R"({"optimizer": {"type": "adam", "params": {"lr": 0.1}},
          "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.2, "warmup_num_steps": "auto"}}})",
      {{"lr", {"3e-4"}}, {"warmup-steps", {"0.1"}}});
  OptimizerOptions optimizer = read.optimizer;
  read.schedule(20, optimizer);
  EXPECT_DOUBLE_EQ(optimizer.learning_rate, 3e-4);
  read.schedule(4, optimizer);  // the last of a tenth of the 50 steps
  EXPECT_LT(optimizer.learning_rate, 3e-4);
  EXPECT_EQ(resolved_["scheduler"]["params"]["warmup_num_steps"], 0.1);
}

TEST_F(ConfigTest, AbsentValuesAreDeepSpeedsAndAutoIsTheTrainers) {
  const EngineOptions none = options("{}");
  EXPECT_EQ(none.optimizer.learning_rate, 5e-5);
  EXPECT_EQ(none.max_gradient_norm, 1);
  EXPECT_FALSE(none.optimizer.decay_biases_and_norms);
  EXPECT_THAT(none.zero, testing::Field(&ZeroOptions::dtype, DType::kFp32));

  const OptimizerOptions absent =
      options(R"({"optimizer": {"type": "Adam", "params": {"torch_adam": true}}})").optimizer;
  EXPECT_EQ(absent.learning_rate, 5e-5);
  EXPECT_EQ(absent.weight_decay, 0.01);
  EXPECT_TRUE(absent.decoupled_decay && absent.decay_biases_and_norms);

  const EngineOptions automatic = options(R"({
      "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "weight_decay": "auto", "torch_adam": true}},
      "zero_optimization": {"reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
      "fp16": {"enabled": "auto"}, "gradient_clipping": "auto"})");
  EXPECT_EQ(automatic.optimizer.learning_rate, 5e-5);
  EXPECT_EQ(automatic.optimizer.weight_decay, 0);
  EXPECT_EQ(automatic.zero.bucket_size, 100 * 100);
  EXPECT_EQ(automatic.zero.dtype, cpu_computes_in(DType::kBf16) ? DType::kBf16 : DType::kFp32);
  resolved_.erase("zerotrain");
  EXPECT_THAT(resolved_.dump(), testing::Not(HasSubstr("auto")));
}

TEST_F(ConfigTest, OldNamesAndLooseTypesMeanWhatTheyDoInDeepSpeed) {
  const EngineOptions read =
      options(R"({"bfloat16": {"enabled": "true"}, "zero_optimization": true, "allgather_size": 2e3,
                                         "communication_data_type": "FP32", "data_types": {"grad_accum_dtype": "torch.float16"}})");
  EXPECT_THAT(read.zero, testing::Field(&ZeroOptions::stage, 1));
  EXPECT_EQ(read.zero.bucket_size, 2000);
  EXPECT_EQ(read.zero.dtype, DType::kBf16);
  EXPECT_EQ(read.zero.communication_dtype, DType::kFp32);
  EXPECT_EQ(read.zero.sum_dtype(), DType::kFp16);
  EXPECT_THAT(log_.warnings, IsEmpty());
}

TEST_F(ConfigTest, SetOverridesAnyKey) {
  const EngineOptions read =
      options(R"({"zero_optimization": {"stage": 1}, "amp": {"enabled": true}})", {},
              {"zero_optimization.stage=3", "optimizer.params.betas=[0.5, 0.6]", "amp=null"});
  EXPECT_EQ(read.zero.stage, 3);
  EXPECT_EQ(read.optimizer.beta2, 0.6);
}

TEST_F(ConfigTest, SetTakesOldNamesToo) {
  const EngineOptions read =
      options("{}", {}, {"bfloat16.enabled=true", "zero_optimization.cpu_offload=true"});
  EXPECT_EQ(read.zero.dtype, DType::kBf16);
  EXPECT_TRUE(read.zero.offloads_optimizer());
  EXPECT_THAT(log_.warnings, IsEmpty());
  EXPECT_NO_THROW(options(resolved_.dump()));
}

TEST_F(ConfigTest, AnUnknownParameterStopsOnlyTraining) {
  const char* text = R"({"optimizer": {"params": {"learning_rate": 1}}})";
  EXPECT_EQ(batch(text, 1).micro_batch, 1);
  EXPECT_THAT([&] { options(text); }, is_refused_with("learning_rate", "no such parameter"));
}

TEST_F(ConfigTest, DecidingOnACopyLeavesTheConfigAsItWas) {
  const RunConfig given = load(R"({"train_batch_size": "auto"})");
  RunConfig copy = given;
  decide_batch(copy, {.samples = {.size = 3}}, log_);
  EXPECT_EQ(copy.record()["train_batch_size"], 3);
  EXPECT_TRUE(given.global_batch.is_auto());
  EXPECT_FALSE(given.record().contains("train_batch_size"));
}

TEST_F(ConfigTest, ABadValueIsAnErrorOnlyForWhatReadsIt) {
  const RunConfig config = load(R"({"optimizer": {"type": "Lamb"}, "fp16": {"hysteresis": -1}})");
  EXPECT_EQ(config.record()["fp16"]["hysteresis"], -1);
  EXPECT_THAT([&] { *config.hysteresis; }, is_refused_with("fp16.hysteresis is -1", "at least 0"));
}

TEST(Table, EachKeyIsThereOnceAndEachDefaultIsValid) {
  std::set<std::string> keys;
  for (const AnySetting* setting : declared_settings().all()) {
    EXPECT_TRUE(keys.insert(setting->key()).second) << setting->key();
    const Json& fallback = setting->rules().fallback;
    if (fallback.is_null()) continue;
    Log log;
    const RunConfig config(Settings().set(setting->key(), fallback.dump()), log);
    for (const AnySetting* read : config.all()) EXPECT_NO_THROW(read->check()) << setting->key();
  }
}

TEST_F(ConfigTest, ZeroPlusPlusIsLeftOutWithANote) {
  load(R"({"zero_optimization": {"zero_quantized_weights": false, "zero_hpz_partition_size": 1}})");
  EXPECT_THAT(log_.notes, IsEmpty());
  load(
      R"({"zero_optimization": {"zero_quantized_gradients": true, "zero_hpz_partition_size": 8}})");
  EXPECT_THAT(log_.notes, ElementsAre(AllOf(HasSubstr("ZeRO++"), HasSubstr("quantized_gradients"),
                                            HasSubstr("hpz"))));
}

TEST_F(ConfigTest, NothingIsIgnoredSilently) {
  load(R"({"steps_per_prints": 2, "_comment": "x", "amp": {"enabled": false},
           "zero_optimization": {"overlap_comm": true, "round_robin_gradients": true}})");
  EXPECT_THAT(log_.warnings, ElementsAre(HasSubstr("steps_per_print?")));
  EXPECT_THAT(log_.notes,
              ElementsAre(AllOf(HasSubstr("overlap_comm"), HasSubstr("round_robin_gradients"))));

  const auto reading = [&](const char* text) { return [this, text] { options(text); }; };
  EXPECT_THAT(reading(R"({"progressive_layer_drop": {"enabled": true}})"),
              is_refused_with("progressive_layer_drop"));
  EXPECT_THAT(reading(R"({"optimizer": {"type": "Adam", "params": {"amsgrad": true}}})"),
              is_refused_with("amsgrad"));
  EXPECT_THAT(reading(R"({"optimizer": {"type": "OneBitLamb"}})"),
              is_refused_with("OneBitLamb", "AdamW"));
  EXPECT_THAT(reading(R"({"scheduler": {"type": "StepLR"}})"),
              is_refused_with("StepLR", "WarmupLR"));
  EXPECT_THAT(reading(R"({"fp16": {"enabled": true}, "bf16": {"enabled": true}})"),
              is_refused_with("fp16", "bf16"));
  EXPECT_THAT(reading(R"({"bf16": true})"), is_refused_with("bf16", "section"));
}

}  // namespace
}  // namespace zerotrain
