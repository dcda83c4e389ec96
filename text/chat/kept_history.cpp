#include "text/chat/kept_history.h"

#include <algorithm>
#include <string>
#include <utility>

namespace zerotrain {
namespace {

size_t after_number(std::string_view text, size_t at) {
  while (at < text.size() && text[at] >= '0' && text[at] <= '9') ++at;
  return at;
}

// Returns the end of the match if `text` has `pattern` at `at`. Numbers in the two may differ.
std::optional<size_t> end_of_match(std::string_view text, size_t at, std::string_view pattern) {
  for (size_t i = 0; i < pattern.size();) {
    if (after_number(pattern, i) > i && after_number(text, at) > at) {
      i = after_number(pattern, i);
      at = after_number(text, at);
    } else if (at < text.size() && text[at] == pattern[i]) {
      ++at;
      ++i;
    } else {
      return std::nullopt;
    }
  }
  return at;
}

bool starts_with_exchange(std::string_view text, const Exchange& exchange) {
  return text.starts_with(exchange.prompt) &&
         text.substr(exchange.prompt.size()).starts_with(exchange.answer.text);
}

}  // namespace

KeptHistory::KeptHistory(const ChatWriter& writer)
    : writer_(writer),
      whole_(writer.render(writer.first_turns(writer.turns().size()),
                           /*add_generation_prompt=*/false)),
      last_question_(1) {
  for (size_t i = 0; i < writer.turns().size(); ++i)
    last_question_.push_back(writer.turns()[i].role == "user" ? i : last_question_.back());
}

bool KeptHistory::has(const Exchange& exchange) const {
  return starts_with_exchange(whole_.text, exchange);
}

// A turn's neighbours are the system turns, the last question, and all turns since the assistant's
// previous turn. If that turn came after the question it is included, since tool results need their
// tool calls.
std::vector<size_t> KeptHistory::neighbours_before(size_t turn) const {
  const std::vector<Turn>& turns = writer_.turns();
  const size_t question = last_question_[turn];
  size_t recent = turn;
  while (recent > 0 && !turns[recent - 1].is_assistant()) --recent;
  if (recent > question) --recent;

  std::vector<size_t> places;
  for (size_t i = 0; i < std::min(recent, question) && turns[i].is_instruction(); ++i)
    places.push_back(i);
  if (question < recent) places.push_back(question);
  for (size_t i = recent; i < turn; ++i) places.push_back(i);
  return places;
}

bool KeptHistory::stays_when_continued(std::vector<size_t> places, const Exchange& exchange) const {
  const std::vector<Turn>& turns = writer_.turns();
  for (size_t i = places.back() + 1; i < turns.size() && !turns[i].is_assistant(); ++i)
    places.push_back(i);
  return starts_with_exchange(writer_.render(places, /*add_generation_prompt=*/true).text,
                              exchange);
}

std::optional<KeptHistory::Place> KeptHistory::find(size_t turn) const {
  std::vector<size_t> places = neighbours_before(turn);
  places.push_back(turn);
  Exchange near;
  try {
    near = writer_.exchange(places);
    if (!stays_when_continued(std::move(places), near)) return std::nullopt;
  } catch (const InputError&) {  // rendering the whole history will show whether the error is real
    return std::nullopt;
  }
  const Range near_span = near.rendering.spans.back();
  const Range span = whole_.spans[turn];
  if (span.empty() || near_span.empty() || near_span.begin > std::ssize(near.prompt))
    return std::nullopt;
  const std::optional<size_t> begin =
      end_of_match(text(), span.begin, std::string_view(near.prompt).substr(near_span.begin));
  const std::optional<size_t> end = begin ? end_of_match(text(), *begin, near.answer.text) : begin;
  if (!end) return std::nullopt;
  return Place{*begin, {whole_.text.substr(*begin, *end - *begin), near.answer.end_token}};
}

}  // namespace zerotrain
