#include "data/chat/preference.h"

namespace zerotrain {
namespace {

// As a record that has only that answer.
Conversation with_answer(const jinja::Value& fields, const char* side) {
  const jinja::Value answer = fields.find(side);
  jinja::Entries record = *fields.entries();
  if (answer.string() != nullptr && fields.find("instruction").defined()) {
    jinja::put(record, "output", answer);
    return conversation_in(record).value();
  }
  jinja::List turns = answer.list() != nullptr ? *answer.list()
                      : answer.entries() != nullptr
                          ? jinja::List{answer}
                          : jinja::List{jinja::Entries{{"role", "assistant"}, {"content", answer}}};
  if (turns.empty()) throw InputError("\"{}\" has no turn", side);
  // An answer may be the whole chat, beside which the prompt is only repeated.
  if (read_turn(turns.front()).is_assistant()) {
    const jinja::Value prompt = first_of(fields, {"prompt", "conversations", "messages"});
    if (!prompt.defined())
      throw InputError("\"{}\" starts with the answer, and the record has no \"prompt\"", side);
    const jinja::List before =
        prompt.string() != nullptr
            ? jinja::List{jinja::Entries{{"role", "user"}, {"content", prompt}}}
            : list_in(prompt, "prompt");
    turns.insert(turns.begin(), before.begin(), before.end());
  }
  jinja::put(record, "messages", turns);
  jinja::put(record, "completion", nullptr);
  return conversation_in(record).value();
}

bool say_the_same(const Turn& a, const Turn& b) {
  return std::tie(a.role, a.content, a.thoughts) == std::tie(b.role, b.content, b.thoughts) &&
         std::ranges::equal(a.calls, b.calls, {}, &Call::given, &Call::given);
}

}  // namespace

std::array<Conversation, 2> preference_in(const jinja::Value& record) {
  const jinja::Value fields = tidied(record);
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
