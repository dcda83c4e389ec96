#include "text/chat/turn_text.h"

#include <algorithm>
#include <string>
#include <vector>

#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace zerotrain {
namespace {

constexpr size_t kNone = std::string_view::npos;

bool is_space(char letter) { return std::string_view(" \t\r\n").find(letter) != kNone; }

std::optional<Range> find_exactly(std::string_view text, std::string_view words, int64_t from) {
  const size_t at = text.find(words, from);
  if (at == kNone) return std::nullopt;
  return Range{0, std::ssize(words)}.shifted(static_cast<int64_t>(at));
}

std::optional<Range> find_ignoring_spaces(std::string_view text, std::string words, int64_t from) {
  std::erase_if(words, is_space);
  std::string letters;
  std::vector<int64_t> places;
  for (int64_t at = from; at < std::ssize(text); ++at) {
    if (is_space(text[at])) continue;
    letters += text[at];
    places.push_back(at);
  }
  const std::optional<Range> found = find_exactly(letters, words, 0);
  if (!found) return std::nullopt;
  return Range{places[found->begin], places[found->end - 1] + 1};
}

// A tool's name counts only outside the reasoning and the text, which may well mention it.
bool has_tool_calls(std::string answer, const Turn& turn, Range reasoning, Range text) {
  answer.erase(text.begin, text.size()).erase(reasoning.begin, reasoning.size());
  int64_t from = 0;
  return std::ranges::all_of(turn.tool_calls, [&](const ToolCall& call) {
    const std::optional<Range> name = find_words(answer, call.name, from);
    if (name) from = name->end;
    return name.has_value();
  });
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  return jinja::strip_right(jinja::strip_left(text));
}

bool contains(std::string_view text, std::string_view part) { return text.find(part) != kNone; }

std::string_view bytes_in(std::string_view text, Range bytes) {
  return text.substr(bytes.begin, bytes.size());
}

size_t common_prefix(std::string_view a, std::string_view b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

std::optional<Range> find_words(std::string_view text, std::string_view words, int64_t from) {
  words = trimmed(words);
  if (const std::optional<Range> found = find_exactly(text, words, from)) return found;
  for (const bool ensure_ascii : {false, true}) {
    const std::string json = jinja::to_json(std::string(words), {.ensure_ascii = ensure_ascii});
    if (const std::optional<Range> found =
            find_exactly(text, json.substr(1, json.size() - 2), from))
      return found;
  }
  return find_ignoring_spaces(text, std::string(words), from);
}

std::optional<TurnPart> part_missing_from(std::string_view answer, const Turn& turn) {
  const std::optional<Range> reasoning = find_words(answer, turn.reasoning);
  const std::optional<Range> text = find_words(answer, turn.text(), reasoning ? reasoning->end : 0);
  if (!text && !find_words(answer, turn.text())) return TurnPart::kText;
  if (!reasoning || !text) return TurnPart::kReasoning;
  if (!turn.tool_calls.empty() && !has_tool_calls(std::string(answer), turn, *reasoning, *text))
    return TurnPart::kToolCalls;
  return std::nullopt;
}

}  // namespace zerotrain
