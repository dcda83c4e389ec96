// Searches a template's output for the contents of a turn.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "text/chat/turn.h"
#include "zerotrain/slice.h"

namespace zerotrain {

constexpr std::string_view kThinkOpen = "<think>";
constexpr std::string_view kThinkClose = "</think>";

std::string_view trimmed(std::string_view text);
bool contains(std::string_view text, std::string_view part);
std::string_view bytes_in(std::string_view text, Range bytes);
size_t common_prefix(std::string_view a, std::string_view b);

// Finds the first occurrence of `words` at or after `from`. The template may have changed the white
// space, or written the words as a JSON string.
std::optional<Range> find_words(std::string_view text, std::string_view words, int64_t from = 0);

enum class TurnPart : uint8_t { kReasoning, kText, kToolCalls };

// The first part of an assistant's turn that is not in `answer`.
std::optional<TurnPart> part_missing_from(std::string_view answer, const Turn& turn);

}  // namespace zerotrain
