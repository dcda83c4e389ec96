#include "generation/scorers.h"

#include <gtest/gtest.h>

#include <vector>

namespace zerotrain {
namespace {

using Pairs = std::vector<std::pair<const char*, const char*>>;  // an answer and its reference

TEST(NumberScorer, ReadsAResultHoweverItIsWritten) {
  for (const auto& [answer, reference] : Pairs{{"7+15=22.", "22"},
                                               {"#### 42\nNext: 3 apples", "42"},
                                               {"#### Step 1\nSo 42", "42"},
                                               {"She loses -$5.", "-5"},
                                               {"It is −2", "-2"},
                                               {"0.0000001", "1e-07"},
                                               {R"(\boxed{(3,4)})", R"(\left( 3, 4 \right))"},
                                               {"22", "3 apples and 19 make 22"},
                                               {R"(\boxed{1{,}200})", "1200"},
                                               {R"(\boxed{\$10,\!000})", "10000"},
                                               {R"(\boxed{x = 5}, not 6)", "5"},
                                               {R"(\boxed{5 \text{ cm}^2})", "5"},
                                               {R"(\boxed{90^\circ})", "90"},
                                               {R"(\boxed{-\dfrac{3}{4}})", "-0.75"},
                                               {R"(\boxed{2 \sqrt{3}})", R"($2\sqrt{3}$.)"},
                                               {R"(So 8, or \boxed{)", "8"}})
    EXPECT_TRUE(is_right(Scorer::kNumber, answer, reference)) << answer;
}

TEST(NumberScorer, TakesNoPartOfAResultForAllOfIt) {
  for (const auto& [answer, reference] : Pairs{{R"(\boxed{2\sqrt{3}})", R"(\boxed{2\sqrt{5}})"},
                                               {"3", R"(2\sqrt{3})"},
                                               {R"(\boxed{2\pi})", "2"},
                                               {"2^10", "10"},
                                               {R"(\boxed{(3, 4)})", R"(\boxed{(3, 5)})"},
                                               {"-7", "1e-07"},
                                               {"5", "1200,5"},
                                               {"4", "(3, 4)"},
                                               {"5", "-$5"},
                                               {"<think>5", "5"},
                                               {"none", "none"}})
    EXPECT_FALSE(is_right(Scorer::kNumber, answer, reference)) << answer;
}

}  // namespace
}  // namespace zerotrain
