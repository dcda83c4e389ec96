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
using ToolCalls = MessageFormat::ToolCalls;

bool names(const ChatTemplate& chat_template, std::string_view word) {
  return chat_template.mentions(formatted("'{}'", word)) ||
         chat_template.mentions(formatted("\"{}\"", word));
}

bool has_field(const ChatTemplate& chat_template, std::string_view key) {
  return names(chat_template, key) || chat_template.mentions(formatted(".{}", key));
}

std::string arguments_text(const ToolCall& call) {
  return call.arguments_text.empty() ? jinja::to_json(call.arguments) : call.arguments_text;
}

bool has_null_content(const Turn& turn, const MessageFormat& message_format) {
  return !turn.tool_calls.empty() && turn.content.empty() &&
         turn.null_content != message_format.swaps_null_and_empty;
}

Value with(const Value& object, const Entries& changes) {
  Entries entries = *object.entries();
  for (const auto& [key, value] : changes) jinja::put(entries, key, value);
  return entries;
}

class MessageFormatter {
 public:
  MessageFormatter(const MessageFormat& message_format, const ChatTemplate& chat_template)
      : message_format_(message_format), chat_template_(chat_template) {}

  Value message(const Turn& turn) {
    const std::string key = reasoning_key(turn);
    Entries entries = {{"role", role(turn)}, {"content", content(turn, !key.empty())}};
    if (!key.empty() && !message_format_.content_as_parts)
      entries.emplace_back(key, turn.reasoning);
    if (turn.is_assistant()) unanswered_.clear();
    if (!turn.tool_calls.empty()) {
      List tool_calls;
      for (const ToolCall& one : turn.tool_calls) tool_calls.push_back(call(one));
      entries.emplace_back("tool_calls", std::move(tool_calls));
    }
    entries.insert(entries.end(), turn.other_fields.begin(), turn.other_fields.end());
    const bool is_result = turn.role == "tool" || turn.role == "ipython";
    return is_result && !unanswered_.empty() ? answering_a_call(std::move(entries))
                                             : std::move(entries);
  }

 private:
  struct Unanswered {
    Value given_id;
    Entries fields;  // the fields that the tool's result must have
  };

  std::string role(const Turn& turn) const {
    if (turn.role == "developer" && !names(chat_template_, turn.role)) return "system";
    if (turn.role == "ipython" && !names(chat_template_, turn.role) &&
        names(chat_template_, "tool"))
      return "tool";
    return turn.role;
  }

  // Returns the field that is to hold the reasoning, or "" if the reasoning stays in the content.
  std::string reasoning_key(const Turn& turn) const {
    if (turn.reasoning.empty()) return "";
    if (!message_format_.reasoning_key.empty()) return message_format_.reasoning_key;
    if (turn.text_begin > 0) return "";
    return turn.reasoning_key.empty() ? "reasoning_content" : turn.reasoning_key;
  }

  Value content(const Turn& turn, bool reasoning_apart) const {
    const std::string text(reasoning_apart ? turn.text() : turn.content);
    if (!message_format_.content_as_parts)
      return has_null_content(turn, message_format_) ? Value(nullptr) : text;
    if (turn.role == "tool" && chat_template_.mentions("tool_calls")) return text;
    List parts;
    if (reasoning_apart)
      parts.emplace_back(Entries{{"type", "thinking"}, {"thinking", turn.reasoning}});
    parts.emplace_back(Entries{{"type", "text"}, {"text", text}});
    return parts;
  }

  Value call(const ToolCall& call) {
    const Value arguments =
        message_format_.arguments_as_text ? arguments_text(call) : call.arguments;
    const Entries function = {{"name", call.name}, {"arguments", arguments}};
    if (message_format_.tool_calls == ToolCalls::kFlat) return function;
    if (message_format_.tool_calls == ToolCalls::kAsGiven) {
      const Value inner = call.given.find("function");
      return with(call.given,
                  inner.truthy() ? Entries{{"function", with(inner, function)}} : function);
    }
    const Value given_id = call.given.find("id");
    const bool fits = given_id.string() != nullptr && given_id.string()->size() == 9;
    const Value id = fits ? given_id : formatted("call{:05}", ++tool_call_count_ % 100'000);
    unanswered_.push_back({given_id, {{"tool_call_id", id}, {"name", call.name}}});
    return Entries{{"id", id}, {"type", "function"}, {"function", function}};
  }

  // Links a tool's result to the tool call with its id, or else to the next unanswered one.
  Value answering_a_call(const Value& result) {
    auto call = std::ranges::find(unanswered_, result.find("tool_call_id"), &Unanswered::given_id);
    if (call == unanswered_.end()) call = unanswered_.begin();
    Value answering = with(result, call->fields);
    if (unanswered_.size() > 1) unanswered_.erase(call);
    return answering;
  }

  const MessageFormat& message_format_;
  const ChatTemplate& chat_template_;
  int64_t tool_call_count_ = 0;
  std::deque<Unanswered> unanswered_;
};

Value tool_in_full(const Value& tool) {
  if (tool.find("function").defined() || !tool.find("name").defined()) return tool;
  return Entries{{"type", "function"}, {"function", tool}};
}

// Appends a copy of every message format so far for each of the option's `values`.
template <class Option>
void vary(std::vector<MessageFormat>& message_formats, Option MessageFormat::* option,
          const std::vector<Option>& values) {
  const size_t count = message_formats.size();
  for (const Option& value : values) {
    for (size_t i = 0; i < count; ++i)
      message_formats.emplace_back(MessageFormat(message_formats[i])).*option = value;
  }
}

}  // namespace

std::vector<MessageFormat> message_formats_of(const Conversation& chat,
                                              const ChatTemplate& chat_template) {
  const auto any_turn = [&](const auto& has) { return std::ranges::any_of(chat.turns, has); };
  const bool has_tool_calls = any_turn([](const Turn& turn) { return !turn.tool_calls.empty(); });
  const bool has_reasoning = any_turn([](const Turn& turn) { return !turn.reasoning.empty(); });
  std::vector<MessageFormat> message_formats(1);
  if (any_turn([](const Turn& turn) { return !turn.tool_calls.empty() && turn.content.empty(); }))
    vary(message_formats, &MessageFormat::swaps_null_and_empty, {true});
  if (has_tool_calls) vary(message_formats, &MessageFormat::arguments_as_text, {true});
  if (has_tool_calls || !chat.tools.empty())
    vary(message_formats, &MessageFormat::tool_calls, {ToolCalls::kInFull, ToolCalls::kFlat});
  std::vector<std::string> keys;
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    if (has_reasoning && has_field(chat_template, key)) keys.emplace_back(key);
  }
  vary(message_formats, &MessageFormat::reasoning_key, keys);
  if (has_field(chat_template, "text"))
    vary(message_formats, &MessageFormat::content_as_parts, {true});
  if (has_reasoning) vary(message_formats, &MessageFormat::inserts_reasoning, {true});
  return message_formats;
}

TemplateInput format_chat(const Conversation& chat, const MessageFormat& message_format,
                          const ChatTemplate& chat_template) {
  TemplateInput input{.variables = chat.variables};
  MessageFormatter formatter(message_format, chat_template);
  for (const Turn& turn : chat.turns) input.messages.push_back(formatter.message(turn));
  List tools = chat.tools;
  if (message_format.tool_calls == ToolCalls::kInFull)
    std::ranges::transform(tools, tools.begin(), tool_in_full);
  if (!tools.empty()) jinja::put(input.variables, "tools", std::move(tools));
  return input;
}

Value format_turn(const Turn& turn, const MessageFormat& message_format,
                  const ChatTemplate& chat_template) {
  return MessageFormatter(message_format, chat_template).message(turn);
}

bool is_misread(const Turn& turn, const MessageFormat& message_format, std::string_view answer) {
  if (has_null_content(turn, message_format) && contains(answer, "None") &&
      !contains(turn.reasoning, "None") &&
      std::ranges::none_of(turn.tool_calls, [](const ToolCall& call) {
        return contains(call.name + jinja::to_text(call.arguments), "None");
      }))
    return true;
  return std::ranges::any_of(turn.tool_calls, [&](const ToolCall& call) {
    if (message_format.arguments_as_text)
      return contains(answer, jinja::to_json(arguments_text(call)));
    return !call.arguments_text.empty() && call.arguments.entries() != nullptr &&
           call.arguments.truthy() && contains(answer, jinja::to_text(call.arguments));
  });
}

}  // namespace zerotrain
