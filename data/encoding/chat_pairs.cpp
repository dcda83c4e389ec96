#include "data/encoding/chat_pairs.h"

#include <algorithm>
#include <span>

#include "text/chat/turn_text.h"

namespace zerotrain {
namespace {

using jinja::Entries;
using jinja::List;
using jinja::Value;
using Messages = std::span<const Value>;

bool say_the_same(const Turn& a, const Turn& b) {
  return std::tie(a.role, a.content, a.reasoning) == std::tie(b.role, b.content, b.reasoning) &&
         std::ranges::equal(a.tool_calls, b.tool_calls, {}, &ToolCall::given, &ToolCall::given);
}

bool is_same_message(const Value& a, const Value& b) {
  return say_the_same(read_turn(a), read_turn(b));
}

bool is_answer(const Value& message) { return read_turn(message).is_assistant(); }

bool starts_with(Messages messages, Messages start) {
  return start.size() < messages.size() &&
         std::ranges::equal(start, messages.first(start.size()), is_same_message);
}

List joined(Messages first, Messages second) {
  List both(first.begin(), first.end());
  both.insert(both.end(), second.begin(), second.end());
  return both;
}

Value message_of(const char* role, const Value& content) {
  return Entries{{"role", role}, {"content", content}};
}

// An answer is a text, one turn, or several.
List turns_of_answer(const Value& answer, std::string_view key) {
  if (answer.list() == nullptr)
    return {answer.entries() != nullptr ? answer : message_of("assistant", answer)};
  if (answer.list()->empty()) throw InputError("\"{}\" has no turn", key);
  return *answer.list();
}

Messages without_last_answer(Messages messages) {
  while (!messages.empty() && is_answer(messages.back()))
    messages = messages.first(messages.size() - 1);
  return messages;
}

// Converts OpenAI's and ms-swift's records to the form with "chosen" and "rejected".
Value in_usual_form(const Value& fields) {
  Entries record = *fields.entries();
  if (fields.find("non_preferred_output").defined()) {  // OpenAI's form
    const Value input = tidied(unquoted(fields.find("input"), "input"));
    for (const auto& [key, value] : *input.entries()) jinja::put(record, key, value);
    jinja::put(record, "chosen", list_in(fields.find("preferred_output"), "preferred_output"));
    jinja::put(record, "rejected", fields.find("non_preferred_output"));
  } else if (!fields.find("rejected").defined()) {  // ms-swift's: its chat has the chosen answer
    const List chat = list_in(first_of(fields, {"messages", "conversations"}), "messages");
    if (chat.empty() || !is_answer(chat.back()))
      throw InputError("\"messages\" must end with the answer that is preferred");
    jinja::put(record, "chosen", chat);
    jinja::put(
        record, "rejected",
        fields.find("rejected_messages").defined()
            ? fields.find("rejected_messages")
            : joined(without_last_answer(chat),
                     turns_of_answer(fields.find("rejected_response"), "rejected_response")));
    for (const char* key : {"messages", "conversations"}) jinja::put(record, key, nullptr);
  }
  return tidied(record);
}

// Puts `before` in front of `turns`, without duplicates. `turns` may already repeat all of
// `before`, perhaps after a system turn of their own, or only the last turns of `before`.
List preceded_by(Messages before, const List& turns) {
  if (before.empty() || starts_with(turns, before)) return turns;
  const Turn first = read_turn(turns.front());
  if (first.is_assistant()) return joined(before, turns);
  if (!std::ranges::search(turns, before, is_same_message).empty()) return turns;
  size_t own = 0;
  while (own < before.size() && !starts_with(turns, before.subspan(own))) ++own;
  if (first.is_instruction()) {
    throw InputError(
        "an answer starts with a system turn, and so is a whole chat, but it lacks turns of the "
        "prompt. Put them in the chat, or remove the prompt");
  }
  return joined(before.first(own), turns);
}

// A prompt that is a text is the user's question, unless the turns have a question already.
List after_question(const Value& prompt, const List& turns) {
  const Turn first = read_turn(turns.front());
  if (first.role != "user" && !first.is_instruction())
    return joined(List{message_of("user", prompt)}, turns);
  const auto has_it = [&](const Value& message) {
    return find_words(read_turn(message).content, text_in(prompt, "prompt")).has_value();
  };
  if (std::ranges::any_of(turns, has_it)) return turns;
  throw InputError(
      "the chat has a question of its own, and none of its turns has the text of \"prompt\". "
      "Make that a turn, or leave it out with --columns prompt=");
}

// Returns the turns of "messages" or "conversations" that precede the answers. That list may end
// with a copy of an answer, as UltraFeedback's does. The copy is dropped, unless the answers
// continue from it with a question of their own.
List history_in(const Value& fields) {
  const Value given = first_of(fields, {"messages", "conversations"});
  if (!given.defined()) return {};
  const List& chat = list_in(given, "messages");
  const List chosen = turns_of_answer(fields.find("chosen"), "chosen");
  const Messages question = without_last_answer(chat);
  if (!is_answer(chosen.front()) && !starts_with(chosen, question)) return chat;
  return {question.begin(), question.end()};
}

// Builds the chat that the record would be if it had only the answer named `side`.
Conversation with_answer(const Value& fields, const char* side) {
  const Value answer = fields.find(side);
  Entries record = *fields.entries();
  if (answer.string() != nullptr && fields.find("instruction").defined()) {
    jinja::put(record, "output", answer);
    return conversation_in(record).value();
  }
  const List history = history_in(fields);
  List turns = preceded_by(history, turns_of_answer(answer, side));
  if (const Value prompt = fields.find("prompt"); prompt.defined()) {
    turns = prompt.list() != nullptr ? preceded_by(*prompt.list(), turns)
                                     : after_question(prompt, turns);
  } else if (history.empty() && is_answer(turns.front())) {
    throw InputError("\"{}\" starts with the answer, and the record has no \"prompt\"", side);
  }
  jinja::put(record, "messages", turns);
  jinja::put(record, "completion", nullptr);
  return conversation_in(record).value();
}

}  // namespace

std::array<Conversation, 2> preference_in(const Value& record) {
  const Value fields = in_usual_form(tidied(record));
  std::array chats = {with_answer(fields, "chosen"), with_answer(fields, "rejected")};
  std::vector<Turn>& chosen = chats[0].turns;
  std::vector<Turn>& rejected = chats[1].turns;
  for (size_t i = 0;
       i + 1 < std::min(chosen.size(), rejected.size()) && say_the_same(chosen[i], rejected[i]);
       ++i)
    chosen[i].trained = rejected[i].trained = false;
  return chats;
}

}  // namespace zerotrain
