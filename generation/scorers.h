// Judges a generated answer by a record's reference answer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace zerotrain {

enum class Scorer : uint8_t {
  kExact,   // the texts are equal, apart from white space at their ends
  kNumber,  // their final numbers are equal
};

// Reasoning up to a "</think>" is left out of both texts, which must be UTF-8.
bool is_right(Scorer scorer, std::string_view answer, std::string_view reference);

// Throws InputError, about a record, unless some answer could be right.
void check_can_score_by(Scorer scorer, const std::optional<std::string>& reference);

}  // namespace zerotrain
