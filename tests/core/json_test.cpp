#include "core/json.h"

#include "tests/support/errors.h"

namespace zerotrain {
namespace {

using test::is_refused_with;

Json typed(std::string_view text) {
  return parse_json(text, {.name = "ds.json", .hand_written = true});
}

TEST(Json, CommentsAndTrailingCommasPassButStringsAreLeftAlone) {
  const Json value = typed(R"({ // one
    "url": "http://a/*b*/#c,]", # two
    "list": [1, 2, /* "three": */ ],
    "quote\"": {"a": 1,},
  })");
  EXPECT_EQ(value,
            Json::parse(R"({"url": "http://a/*b*/#c,]", "list": [1, 2], "quote\"": {"a": 1}})"));
}

TEST(Json, ErrorsGiveTheLineAsTheUserSeesIt) {
  EXPECT_THAT([] { typed("/* a\nb */ {\n\"a\": 1\n\"b\": 2}"); },
              is_refused_with("ds.json, line 4"));
  EXPECT_THAT([] { parse_json("{]", {"data", 17}); }, is_refused_with("data, line 17, column 2"));
  EXPECT_THAT([] { typed(""); }, is_refused_with("line 1"));
}

TEST(Json, ARepeatedKeyIsRefusedOnlyWithinOneObject) {
  EXPECT_EQ(typed(R"({"a": {"a": 1}, "b": {"a": 2}})")["b"]["a"], 2);
  EXPECT_THAT([] { typed("{\"a\": {\"b\": 1},\n\"a\": 2}"); },
              is_refused_with("line 2", "\"a\" is given twice"));
}

TEST(Json, DeepNestingIsRefusedBeforeItCanOverflowTheStack) {
  EXPECT_THAT([] { parse_json(std::string(100000, '[') + std::string(100000, ']'), {"x"}); },
              is_refused_with("nested"));
}

}  // namespace
}  // namespace zerotrain
