// Python's string operations, on UTF-8.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace zerotrain::jinja {

std::vector<std::string_view> characters_of(std::string_view text);
std::string character_for(uint32_t code);
bool is_white_space(std::string_view character);

// Both functions remove the given characters, or by default white space.
std::string_view strip_left(std::string_view text,
                            std::optional<std::string_view> characters = std::nullopt);
std::string_view strip_right(std::string_view text,
                             std::optional<std::string_view> characters = std::nullopt);

// Splits at most `limit` times, unless `limit` is negative. With no separator, splits at runs of
// white space.
std::vector<std::string_view> split(std::string_view text,
                                    std::optional<std::string_view> separator, int64_t limit = -1);

enum class LetterCase : uint8_t { kLower, kUpper, kCapitalized, kTitle };
std::string in_case(std::string_view text, LetterCase wanted);

}  // namespace zerotrain::jinja
