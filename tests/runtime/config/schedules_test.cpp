// The expected learning rates and betas come from DeepSpeed's schedulers
// (tests/fixtures/README.md).
#include "runtime/config/decide.h"
#include "tests/support/errors.h"

namespace zerotrain {
namespace {

RunConfig config_with(const Json& type, const Json& parameters, double learning_rate, Log& log) {
  const Json config = {{"optimizer", {{"params", {{"lr", learning_rate}}}}},
                       {"scheduler", {{"type", type}, {"params", parameters}}}};
  return {{.config_json = config.dump()}, log};
}

class ScheduleTest : public testing::TestWithParam<std::string> {};

TEST_P(ScheduleTest, FollowsDeepSpeed) {
  const Json fixture = read_json_object("fixtures/deepspeed.json");
  int rows = 0;
  for (const Json& row : fixture["schedules"]) {
    if (row["type"] != GetParam()) continue;
    ++rows;
    test::RecordingLog log;
    RunConfig config = config_with(row["type"], row["params"], row["lr"], log);
    const Schedule schedule = decide_schedule(config, 1000, log);
    for (int64_t updates = 0; const Json& expected : row["steps"]) {
      OptimizerOptions optimizer{.learning_rate = row["lr"]};
      schedule(updates++, optimizer);
      EXPECT_THAT(
          (std::vector{optimizer.learning_rate, optimizer.beta1, optimizer.beta2}),
          testing::Pointwise(testing::DoubleNear(1e-11), expected.get<std::vector<double>>()))
          << row["params"] << ", step " << updates;
    }
    // The record has every parameter, and the key check must know them all.
    const RunConfig reused({.config_json = config.record().dump()}, log);
    EXPECT_NO_THROW(reused.check_parameter_names());
    EXPECT_THAT(log.warnings, testing::IsEmpty());
  }
  EXPECT_GT(rows, 0) << "add rows for this scheduler to fixtures/record_deepspeed.py";
}

// The Trainer's schedulers, whose names are in lower case, are compared with transformers in
// e2e/runtime/test_validation.py.
std::vector<std::string> deepspeeds_schedulers() {
  std::vector<std::string> types = declared_settings().scheduler_type.rules().choices;
  std::erase_if(types, [](const std::string& type) { return type == lowercase(type); });
  return types;
}

INSTANTIATE_TEST_SUITE_P(Registered, ScheduleTest, testing::ValuesIn(deepspeeds_schedulers()),
                         [](const auto& test) { return test.param; });

TEST(Schedule, WithNoWarmUpTheFirstStepHasThePeakLearningRate) {
  for (const std::string type : {"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"}) {
    Log log;
    RunConfig config = config_with(type, {{"warmup_num_steps", "auto"}}, 0.5, log);
    OptimizerOptions optimizer{.learning_rate = 0.5};
    decide_schedule(config, 10, log)(0, optimizer);
    EXPECT_DOUBLE_EQ(optimizer.learning_rate, 0.5) << type;
  }
}

}  // namespace
}  // namespace zerotrain
