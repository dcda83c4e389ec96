#include "text/chat/exchange.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace zerotrain {
namespace {

using jinja::Rendering;

constexpr std::string_view kOtherTemplate = "--chat-template chatml, or a template that does";

// Returns what the template wrote after the last message.
std::string_view after_turns(const Rendering& rendering) {
  int64_t end = 0;
  for (const Range span : rendering.spans) end = std::max(end, span.end);
  return std::string_view(rendering.text).substr(end);
}

// Finds where a turn starts when the template has changed the earlier turns and writes no turn from
// its loop. The turn follows the longest suffix of the prompt that `text` still contains. That
// suffix must include `last_words`, the text of the turn before.
std::optional<size_t> place_after(std::string_view prompt, std::string_view text,
                                  std::string_view last_words) {
  size_t found = 0;
  for (size_t too_long = prompt.size() + 1; too_long - found > 1;) {
    const size_t size = std::midpoint(found, too_long);
    (contains(text, prompt.substr(prompt.size() - size)) ? found : too_long) = size;
  }
  const std::string_view ending = prompt.substr(prompt.size() - found);
  if (!find_words(ending, last_words)) return std::nullopt;
  return text.rfind(ending) + found;
}

// Puts a unique marker into that part of the turn, one for each tool call, and returns the markers.
std::vector<std::string> mark(TurnPart part, Turn& turn) {
  std::vector<std::string> marks;
  const auto next = [&] { return marks.emplace_back(formatted("zq{}qz", marks.size())); };
  if (part == TurnPart::kToolCalls) {
    for (ToolCall& call : turn.tool_calls) call.name = next();
  } else if (part == TurnPart::kText && !trimmed(turn.text()).empty()) {
    turn.content += next();
  } else if (part == TurnPart::kReasoning && !trimmed(turn.reasoning).empty()) {
    const std::string letters = next();
    turn.reasoning += letters;
    if (turn.text_begin > 0) {
      turn.content.insert(turn.content.rfind(kThinkClose, turn.text_begin - 1), letters);
      turn.text_begin += letters.size();
    }
  }
  return marks;
}

}  // namespace

ChatWriter::ChatWriter(const Conversation& chat, const MessageFormat& message_format,
                       const ChatTemplate& chat_template, const Tokenizer& tokenizer)
    : chat_(chat),
      message_format_(message_format),
      chat_template_(chat_template),
      tokenizer_(tokenizer),
      input_(format_chat(chat, message_format, chat_template)),
      all_(chat.turns.size()) {
  std::iota(all_.begin(), all_.end(), 0);
}

jinja::List ChatWriter::messages_at(Places places) const {
  jinja::List messages;
  for (const size_t place : places) messages.push_back(input_.messages[place]);
  return messages;
}

Rendering ChatWriter::render(Places places, bool add_generation_prompt) const {
  return chat_template_.render(messages_at(places), input_.variables, add_generation_prompt);
}

Exchange ChatWriter::exchange(Places places) const {
  const Places history = places.first(places.size() - 1);
  Rendering with_turn = render(places, /*add_generation_prompt=*/false);
  Rendering prompt = prompt_of(history, with_turn);
  check_prompt(prompt, history);
  Answer answer = answer_after(prompt, with_turn, places);
  check_answer(answer, prompt, places);
  return {std::move(prompt.text), std::move(answer), std::move(with_turn)};
}

// Most templates have no prompt for a chat that the assistant opens.
Rendering ChatWriter::prompt_of(Places history, const Rendering& with_turn) const {
  try {
    return render(history, /*add_generation_prompt=*/true);
  } catch (const InputError&) {
    if (!history.empty() || with_turn.spans.back().empty()) throw;
    return {with_turn.text.substr(0, with_turn.spans.back().begin)};
  }
}

// Returns the generation prompt: the text that opens the assistant's turn.
std::string ChatWriter::opening_of(Places history, const Rendering& prompt,
                                   const Rendering& with_turn) const {
  const std::string_view before = bytes_in(with_turn.text, {0, with_turn.spans.back().begin});
  if (prompt.text.starts_with(before)) return prompt.text.substr(before.size());
  const std::string without = render(history, /*add_generation_prompt=*/false).text;
  return prompt.text.starts_with(without) ? prompt.text.substr(without.size())
                                          : std::string(after_turns(prompt));
}

Answer ChatWriter::answer_after(const Rendering& prompt, const Rendering& with_turn,
                                Places places) const {
  const Turn& turn = chat_.turns[places.back()];
  const std::string_view text = with_turn.text;
  const Range span = with_turn.spans.back();
  const auto ending = [&](std::string_view written, size_t end) {
    return through_end_token(written, text.substr(end), turn, tokenizer_);
  };
  if (text.starts_with(prompt.text)) {
    const size_t begin = prompt.text.size();
    const size_t end = span.end > std::ssize(prompt.text) ? span.end : text.size();
    return ending(text.substr(begin, end - begin), end);
  }
  const Places history = places.first(places.size() - 1);
  if (!span.empty()) {
    const std::string opening = opening_of(history, prompt, with_turn);
    return ending(after_opening(bytes_in(text, span), opening, turn, chat_template_), span.end);
  }
  const std::string without = render(history, /*add_generation_prompt=*/false).text;
  if (text.starts_with(without) && prompt.text.starts_with(without)) {
    const std::string_view opening = std::string_view(prompt.text).substr(without.size());
    return ending(after_opening(text.substr(without.size()), opening, turn, chat_template_),
                  text.size());
  }
  const std::optional<size_t> begin =
      history.empty() ? std::nullopt
                      : place_after(prompt.text, text, chat_.turns[history.back()].text());
  if (!begin) {
    throw LostInTemplate("{} does not write turn {} after the prompt that it gives for it. Use {}",
                         chat_template_.origin(), places.back() + 1, kOtherTemplate);
  }
  return ending(text.substr(*begin), text.size());
}

// Only the generation prompt is searched, because earlier turns may have reasoning too.
Thinking ChatWriter::thinking_in(const Rendering& prompt, Places history) const {
  if (history.empty() || !prompt.spans.back().empty())
    return thinking_after(after_turns(prompt), chat_template_);
  const std::string without = render(history, /*add_generation_prompt=*/false).text;
  return thinking_after(std::string_view(prompt.text).substr(common_prefix(prompt.text, without)),
                        chat_template_);
}

void ChatWriter::check_answer(Answer& answer, const Rendering& prompt, Places places) const {
  const size_t place = places.back();
  Turn turn = chat_.turns[place];
  if (!turn.trained) turn.reasoning.clear();
  std::optional<TurnPart> missing = part_missing_from(answer.text, turn);
  if (!missing && !turn.tool_calls.empty() && !writes(TurnPart::kText, turn, places))
    missing = TurnPart::kText;
  if (!missing && !writes(TurnPart::kReasoning, turn, places)) missing = TurnPart::kReasoning;
  const Thinking thinking = turn.reasoning.empty()
                                ? Thinking::kNotBegun
                                : thinking_in(prompt, places.first(places.size() - 1));
  if (missing == TurnPart::kReasoning && message_format_.inserts_reasoning) {
    if (std::optional<std::string> whole =
            with_reasoning(answer.text, turn, thinking, chat_template_)) {
      answer.text = std::move(*whole);
      missing = part_missing_from(answer.text, turn);
    }
  }
  const auto refuse = [&](std::string_view part, std::string_view remedy) {
    throw LostInTemplate("{} does not write {} of turn {}. Use {}{}", chat_template_.origin(), part,
                         place + 1, kOtherTemplate, remedy);
  };
  if (thinking == Thinking::kClosed && (missing == TurnPart::kReasoning || turn.text_begin == 0)) {
    throw LostInTemplate(
        "turn {} has reasoning, but {} gives it a prompt that turns thinking off. Turn it on, as "
        "with --chat-template-kwargs '{{\"enable_thinking\": true}}', or remove the reasoning",
        place + 1, chat_template_.origin());
  }
  if (missing == TurnPart::kReasoning) refuse("the reasoning", ", or remove it");
  if (missing == TurnPart::kText)
    turn.tool_calls.empty() ? refuse("the text", "")
                            : refuse("the text beside the tool calls", ", or remove it");
  if (missing == TurnPart::kToolCalls || is_misread(turn, message_format_, answer.text) ||
      !writes(TurnPart::kToolCalls, turn, places)) {
    turn.tool_calls.size() == 1
        ? refuse("the tool call", "")
        : refuse(formatted("all {} tool calls", turn.tool_calls.size()), "");
  }
}

// Whether the template renders that part of the turn. A word such as "think" or "end" may be in the
// answer only by the template's own tags or by another part of the turn, so the turn is rendered
// again with markers in the part.
bool ChatWriter::writes(TurnPart part, Turn turn, Places places) const {
  const std::vector<std::string> marks = mark(part, turn);
  if (marks.empty()) return true;
  jinja::List messages = messages_at(places);
  messages.back() = format_turn(turn, message_format_, chat_template_);
  try {
    const std::string text =
        chat_template_.render(messages, input_.variables, /*add_generation_prompt=*/false).text;
    return std::ranges::all_of(marks, [&](const std::string& one) { return contains(text, one); });
  } catch (const InputError&) {
    return true;  // the template looks the names up, so it does read them
  }
}

// Checks that the turns since the assistant's last are in the prompt. A template may alter a turn's
// text, or have the same few letters elsewhere. In doubt, the text is changed to see whether the
// prompt depends on it.
void ChatWriter::check_prompt(const Rendering& prompt, Places history) const {
  constexpr size_t kUnmistakable = 16;
  if (message_format_.content_as_parts && contains(prompt.text, "[{'type': 'text', 'text': "))
    throw InputError("{} does not accept content as a list of parts", chat_template_.origin());
  for (size_t i = history.size(); i-- > 0;) {
    const Turn& turn = chat_.turns[history[i]];
    if (turn.is_assistant()) break;
    const std::string_view words = trimmed(turn.text());
    if (find_words(bytes_in(prompt.text, prompt.spans[i]), words) ||
        (words.size() >= kUnmistakable && find_words(prompt.text, words)))
      continue;
    jinja::List messages = messages_at(history);
    jinja::Entries changed = *messages[i].entries();
    const std::string other = formatted("{}.", words);
    jinja::put(changed, "content",
               messages[i].find("content").list() == nullptr
                   ? jinja::Value(other)
                   : jinja::List{jinja::Entries{{"type", "text"}, {"text", other}}});
    messages[i] = std::move(changed);
    if (chat_template_.render(messages, input_.variables, /*add_generation_prompt=*/true).text ==
        prompt.text) {
      throw LostInTemplate("{} does not write turn {}, whose role is {}. Use {}",
                           chat_template_.origin(), history[i] + 1, turn.role, kOtherTemplate);
    }
  }
}

}  // namespace zerotrain
