#include "text/chat/answer.h"

#include <algorithm>
#include <array>
#include <vector>

#include "text/chat/turn_text.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

struct ReasoningTags {
  std::string_view open;
  std::string_view close;
  std::string_view after_close;
};

constexpr auto kReasoningTags = std::to_array<ReasoningTags>(
    {{kThinkOpen, kThinkClose, "\n\n"}, {"<|channel>thought", "<channel|>", ""}});

const ReasoningTags* tags_of(const ChatTemplate& chat_template) {
  const auto* tags = std::ranges::find_if(kReasoningTags, [&](const ReasoningTags& known) {
    return chat_template.mentions(known.close);
  });
  return tags != kReasoningTags.end() ? tags : nullptr;
}

// Returns what follows the opening tag of the reasoning, if the text starts with that tag.
std::optional<std::string_view> inside_reasoning(std::string_view text, const ReasoningTags& tags) {
  text = jinja::strip_left(text);
  if (!text.starts_with(tags.open)) return std::nullopt;
  return text.substr(tags.open.size());
}

std::string_view without_empty_reasoning(std::string_view text, const ReasoningTags& tags) {
  const std::string_view inside = jinja::strip_left(inside_reasoning(text, tags).value_or(text));
  if (!inside.starts_with(tags.close)) return text;
  return jinja::strip_left(inside.substr(tags.close.size()));
}

// A turn's header runs as far as `written` and `opening` agree, but ends neither inside a tag nor
// inside the turn's text.
size_t size_of_header(std::string_view written, std::string_view opening, const Turn& turn) {
  size_t size = character_start(written, common_prefix(written, opening));
  if (const size_t bracket = written.substr(0, size).find_last_of("<>[]");
      size < opening.size() && bracket != std::string_view::npos &&
      contains("<[", written.substr(bracket, 1)))
    size = bracket;
  const std::string_view text = trimmed(turn.text());
  return text.empty() ? size : std::min(size, written.rfind(text));
}

// Tool calls and reasoning have closing tags of their own, at which a model does not stop.
bool can_end(const Tokenizer::Added& token, std::string_view text, const Turn& turn,
             const Tokenizer& tokenizer) {
  if (token.id == tokenizer.eos_id()) return true;
  return (token.special || turn.tool_calls.empty()) &&
         !bytes_in(text, token.bytes).starts_with("</");
}

std::optional<Tokenizer::Added> end_token_in(std::string_view written, const Turn& turn,
                                             const Tokenizer& tokenizer) {
  const std::vector<Tokenizer::Added> tokens = tokenizer.added_in(written);
  if (tokens.empty() || !can_end(tokens.back(), written, turn, tokenizer)) return std::nullopt;
  const Tokenizer::Added& last = tokens.back();
  const std::string_view after = trimmed(written.substr(last.bytes.end));
  const bool all_is_said = turn.tool_calls.empty() && !trimmed(turn.text()).empty() &&
                           !contains(after, trimmed(turn.text())) &&
                           find_words(written.substr(0, last.bytes.begin), turn.text()) &&
                           !contains(turn.content, bytes_in(written, last.bytes));
  if (!after.empty() && !all_is_said) return std::nullopt;
  // Some templates write an end token after the tool calls, and another after an empty text.
  // Inference stops at the first.
  if (turn.tool_calls.empty() || last.id != tokenizer.eos_id()) return last;
  const auto is_the_end = [&](const Tokenizer::Added& token) {
    return token.id == last.id && !part_missing_from(written.substr(0, token.bytes.begin), turn);
  };
  const auto first = std::ranges::find_if(tokens, is_the_end);
  return first != tokens.end() ? *first : last;
}

}  // namespace

Answer through_end_token(std::string_view written, std::string_view trailer, const Turn& turn,
                         const Tokenizer& tokenizer) {
  if (const std::optional<Tokenizer::Added> end = end_token_in(written, turn, tokenizer))
    return {std::string(written.substr(0, end->bytes.end)), end->id};
  const std::vector<Tokenizer::Added> later = tokenizer.added_in(trailer);
  if (later.empty() || !trimmed(trailer.substr(0, later[0].bytes.begin)).empty() ||
      later[0].id == tokenizer.eos_id() || !can_end(later[0], trailer, turn, tokenizer))
    return {std::string(written)};
  return {formatted("{}{}", written, trailer.substr(0, later[0].bytes.end)), later[0].id};
}

std::string after_opening(std::string_view written, std::string_view opening, const Turn& turn,
                          const ChatTemplate& chat_template) {
  const Thinking thinking = thinking_after(opening, chat_template);
  if (thinking == Thinking::kNotBegun)
    return std::string(written.substr(size_of_header(written, opening, turn)));
  const ReasoningTags& tags = *tags_of(chat_template);
  const size_t open = opening.rfind(tags.open);
  const std::string_view rest =
      written.substr(size_of_header(written, opening.substr(0, open), turn));
  if (thinking == Thinking::kClosed) return std::string(without_empty_reasoning(rest, tags));
  if (const std::optional<std::string_view> inside = inside_reasoning(rest, tags)) {
    const std::string_view prompted = opening.substr(open + tags.open.size());
    return std::string(inside->substr(common_prefix(*inside, prompted)));
  }
  if (contains(rest, tags.close)) return std::string(rest);
  return formatted("\n{}{}{}", tags.close, tags.after_close, jinja::strip_left(rest));
}

Thinking thinking_after(std::string_view opening, const ChatTemplate& chat_template) {
  const ReasoningTags* tags = tags_of(chat_template);
  const size_t open = tags != nullptr ? opening.rfind(tags->open) : std::string_view::npos;
  if (open == std::string_view::npos) return Thinking::kNotBegun;
  return contains(opening.substr(open), tags->close) ? Thinking::kClosed : Thinking::kOpen;
}

std::optional<std::string> with_reasoning(std::string_view answer, const Turn& turn,
                                          Thinking thinking, const ChatTemplate& chat_template) {
  const ReasoningTags* tags = tags_of(chat_template);
  if (tags == nullptr || thinking == Thinking::kClosed) return std::nullopt;
  const std::string_view rest = jinja::strip_left(without_empty_reasoning(answer, *tags));
  if (contains(rest, tags->close)) return std::nullopt;
  const bool opened = thinking == Thinking::kOpen;
  if (!opened && tags->open == kThinkOpen && turn.content.starts_with(kThinkOpen))
    return formatted("{}{}", turn.content.substr(0, turn.text_begin), rest);
  return formatted("{}{}\n{}{}{}", opened ? "" : formatted("{}\n", tags->open),
                   trimmed(turn.reasoning), tags->close, tags->after_close, rest);
}

}  // namespace zerotrain
