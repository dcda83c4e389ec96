#include "text/chat/message_format.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "text/chat/turn_text.h"
#include "text/jinja/printing.h"

namespace zerotrain {
namespace {

using jinja::Entries;
using jinja::List;
using jinja::Value;
using Calls = MessageFormat::Calls;

bool names(const ChatTemplate& format, std::string_view word) {
  return format.mentions(formatted("'{}'", word)) || format.mentions(formatted("\"{}\"", word));
}

bool has_field(const ChatTemplate& format, std::string_view key) {
  return names(format, key) || format.mentions(formatted(".{}", key));
}

std::string arguments_text(const Call& call) {
  return call.arguments_text.empty() ? jinja::to_json(call.arguments) : call.arguments_text;
}

bool has_null_content(const Turn& turn, const MessageFormat& spelling) {
  return !turn.calls.empty() && turn.content.empty() &&
         turn.null_content != spelling.swaps_null_and_empty;
}

Value with(const Value& object, const Entries& changes) {
  Entries entries = *object.entries();
  for (const auto& [key, value] : changes) jinja::put(entries, key, value);
  return entries;
}

class Speller {
 public:
  Speller(const MessageFormat& spelling, const ChatTemplate& format)
      : spelling_(spelling), format_(format) {}

  Value message(const Turn& turn) {
    const std::string key = thoughts_key(turn);
    Entries entries = {{"role", role(turn)}, {"content", content(turn, !key.empty())}};
    if (!key.empty() && !spelling_.content_as_parts) entries.emplace_back(key, turn.thoughts);
    if (turn.is_assistant()) unanswered_.clear();
    if (!turn.calls.empty()) {
      List calls;
      for (const Call& one : turn.calls) calls.push_back(call(one));
      entries.emplace_back("tool_calls", std::move(calls));
    }
    entries.insert(entries.end(), turn.other_fields.begin(), turn.other_fields.end());
    const bool is_result = turn.role == "tool" || turn.role == "ipython";
    return is_result && !unanswered_.empty() ? answering_a_call(std::move(entries))
                                             : std::move(entries);
  }

 private:
  struct Unanswered {
    Value given_id;
    Entries fields;  // of its result
  };

  std::string role(const Turn& turn) const {
    if (turn.role == "developer" && !names(format_, turn.role)) return "system";
    if (turn.role == "ipython" && !names(format_, turn.role) && names(format_, "tool"))
      return "tool";
    return turn.role;
  }

  // Empty if they stay in the content.
  std::string thoughts_key(const Turn& turn) const {
    if (turn.thoughts.empty()) return "";
    if (!spelling_.thoughts_key.empty()) return spelling_.thoughts_key;
    if (turn.text_begin > 0) return "";
    return turn.thoughts_key.empty() ? "reasoning_content" : turn.thoughts_key;
  }

  Value content(const Turn& turn, bool thoughts_apart) const {
    const std::string text(thoughts_apart ? turn.text() : turn.content);
    if (!spelling_.content_as_parts)
      return has_null_content(turn, spelling_) ? Value(nullptr) : text;
    if (turn.role == "tool" && format_.mentions("tool_calls")) return text;
    List parts;
    if (thoughts_apart)
      parts.emplace_back(Entries{{"type", "thinking"}, {"thinking", turn.thoughts}});
    parts.emplace_back(Entries{{"type", "text"}, {"text", text}});
    return parts;
  }

  Value call(const Call& call) {
    const Value arguments = spelling_.arguments_as_text ? arguments_text(call) : call.arguments;
    const Entries function = {{"name", call.name}, {"arguments", arguments}};
    if (spelling_.calls == Calls::kFlat) return function;
    if (spelling_.calls == Calls::kAsGiven) {
      const Value inner = call.given.find("function");
      return with(call.given,
                  inner.truthy() ? Entries{{"function", with(inner, function)}} : function);
    }
    const Value given_id = call.given.find("id");
    const bool fits = given_id.string() != nullptr && given_id.string()->size() == 9;
    const Value id = fits ? given_id : formatted("call{:05}", ++calls_ % 100'000);
    unanswered_.push_back({given_id, {{"tool_call_id", id}, {"name", call.name}}});
    return Entries{{"id", id}, {"type", "function"}, {"function", function}};
  }

  // The call whose id it has, or else the next.
  Value answering_a_call(const Value& result) {
    auto call = std::ranges::find(unanswered_, result.find("tool_call_id"), &Unanswered::given_id);
    if (call == unanswered_.end()) call = unanswered_.begin();
    Value answering = with(result, call->fields);
    if (unanswered_.size() > 1) unanswered_.erase(call);
    return answering;
  }

  const MessageFormat& spelling_;
  const ChatTemplate& format_;
  int64_t calls_ = 0;
  std::deque<Unanswered> unanswered_;
};

Value tool_in_full(const Value& tool) {
  if (tool.find("function").defined() || !tool.find("name").defined()) return tool;
  return Entries{{"type", "function"}, {"function", tool}};
}

// Each spelling so far, with each of the values in turn.
template <class Option>
void vary(std::vector<MessageFormat>& spellings, Option MessageFormat::* option,
          const std::vector<Option>& values) {
  const size_t count = spellings.size();
  for (const Option& value : values) {
    for (size_t i = 0; i < count; ++i)
      spellings.emplace_back(MessageFormat(spellings[i])).*option = value;
  }
}

}  // namespace

std::vector<MessageFormat> spellings_of(const Conversation& chat, const ChatTemplate& format) {
  const auto any_turn = [&](const auto& has) { return std::ranges::any_of(chat.turns, has); };
  const bool has_calls = any_turn([](const Turn& turn) { return !turn.calls.empty(); });
  const bool has_thoughts = any_turn([](const Turn& turn) { return !turn.thoughts.empty(); });
  std::vector<MessageFormat> spellings(1);
  if (any_turn([](const Turn& turn) { return !turn.calls.empty() && turn.content.empty(); }))
    vary(spellings, &MessageFormat::swaps_null_and_empty, {true});
  if (has_calls) vary(spellings, &MessageFormat::arguments_as_text, {true});
  if (has_calls || !chat.tools.empty())
    vary(spellings, &MessageFormat::calls, {Calls::kInFull, Calls::kFlat});
  std::vector<std::string> keys;
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    if (has_thoughts && has_field(format, key)) keys.emplace_back(key);
  }
  vary(spellings, &MessageFormat::thoughts_key, keys);
  if (has_field(format, "text")) vary(spellings, &MessageFormat::content_as_parts, {true});
  if (has_thoughts) vary(spellings, &MessageFormat::inserts_thoughts, {true});
  return spellings;
}

SpelledChat spell(const Conversation& chat, const MessageFormat& spelling,
                  const ChatTemplate& format) {
  SpelledChat spelled{.variables = chat.variables};
  Speller speller(spelling, format);
  for (const Turn& turn : chat.turns) spelled.messages.push_back(speller.message(turn));
  List tools = chat.tools;
  if (spelling.calls == Calls::kInFull) std::ranges::transform(tools, tools.begin(), tool_in_full);
  if (!tools.empty()) jinja::put(spelled.variables, "tools", std::move(tools));
  return spelled;
}

Value spell(const Turn& turn, const MessageFormat& spelling, const ChatTemplate& format) {
  return Speller(spelling, format).message(turn);
}

bool is_misread(const Turn& turn, const MessageFormat& spelling, std::string_view answer) {
  if (has_null_content(turn, spelling) && contains(answer, "None") &&
      !contains(turn.thoughts, "None") && std::ranges::none_of(turn.calls, [](const Call& call) {
        return contains(call.name + jinja::to_text(call.arguments), "None");
      }))
    return true;
  return std::ranges::any_of(turn.calls, [&](const Call& call) {
    if (spelling.arguments_as_text) return contains(answer, jinja::to_json(arguments_text(call)));
    return !call.arguments_text.empty() && call.arguments.entries() != nullptr &&
           call.arguments.truthy() && contains(answer, jinja::to_text(call.arguments));
  });
}

}  // namespace zerotrain
