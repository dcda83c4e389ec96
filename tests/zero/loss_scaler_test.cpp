// The expected scales are those of DeepSpeed's DynamicLossScaler (tests/fixtures/README.md).
#include "zero/loss_scaler.h"

#include <gmock/gmock.h>

#include "core/json.h"

namespace zerotrain {
namespace {

TEST(LossScaler, FollowsDeepSpeed) {
  const Json cases = read_json_object("fixtures/deepspeed.json")["loss_scales"];
  ASSERT_FALSE(cases.empty());
  for (const Json& recorded : cases) {
    LossScaler scaler({.dynamic = true,
                       .initial_scale = 65536,
                       .window = recorded["window"],
                       .hysteresis = recorded["hysteresis"],
                       .consecutive_hysteresis = recorded["consecutive"]});
    std::vector<double> scales;
    for (const char mark : recorded["overflows"].get<std::string>()) {
      scaler.update(mark == 'x');
      scales.push_back(scaler.scale());
    }
    EXPECT_EQ(Json(scales), recorded["scales"]);
  }
}

TEST(LossScaler, GivesUpAtItsMinimumButAFixedScaleNeverMoves) {
  LossScaler dynamic({.dynamic = true, .initial_scale = 2, .hysteresis = 1});
  dynamic.update(true);
  EXPECT_THAT([&] { dynamic.update(true); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("minimum")));

  LossScaler fixed({.initial_scale = 128});
  for (int step = 0; step < 20; ++step) fixed.update(true);
  EXPECT_EQ(fixed.scale(), 128);
}

}  // namespace
}  // namespace zerotrain
