#include "data/conversation.h"

#include <map>

#include "core/json.h"
#include "data/jinja/printing.h"

namespace zerotrain {
namespace {

using jinja::Entries;
using jinja::Value;

// With its keys in lower case, and without its null fields.
Value tidied(const Value& object) {
  Entries entries;
  for (const auto& [key, value] : object.entries() != nullptr ? *object.entries() : Entries()) {
    if (!value.is_none()) jinja::put(entries, lowercase(key), value);
  }
  return entries;
}

Value first_of(const Value& object, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (object.find(key).defined()) return object.find(key);
  }
  return {};
}

const jinja::List& list_in(const Value& value, std::string_view key) {
  if (value.list() == nullptr)
    throw InputError("\"{}\" must be a list, not {}", key, value.description());
  return *value.list();
}

// A number is how a spreadsheet saves the answer "42".
std::string text_in(const Value& value, std::string_view key) {
  if (value.string() == nullptr && !value.number())
    throw InputError("\"{}\" must be a string, not {}", key,
                     value.defined() ? value.description() : "missing");
  return jinja::to_text(value);
}

std::string role_of(const Value& message) {
  static const std::map<std::string, std::string> kRoles = {
      {"system", "system"},    {"developer", "developer"}, {"user", "user"},
      {"human", "user"},       {"assistant", "assistant"}, {"gpt", "assistant"},
      {"model", "assistant"},  {"bot", "assistant"},       {"tool", "tool"},
      {"observation", "tool"}, {"ipython", "ipython"}};
  const std::string given = text_in(first_of(message, {"role", "from"}), "role");
  const auto role = kRoles.find(lowercase(given));
  // A template would drop such a turn, or the loss would pass it over.
  if (role == kRoles.end())
    throw InputError("the role \"{}\" is unknown; use system, user, assistant or tool",
                     given.substr(0, 40));
  return role->second;
}

Turn turn_of(const std::string& role, const std::string& content) {
  return {Entries{{"role", role}, {"content", content}}, role == "assistant"};
}

void add_turns(Conversation& chat, const Value& messages, std::string_view key,
               bool may_train = true) {
  for (const Value& given : list_in(messages, key)) {
    const Value message = tidied(given);
    const std::string role = role_of(message);
    Value content = first_of(message, {"content", "value"});
    if (!content.defined() && message.find("tool_calls").defined()) content = "";
    if (content.list() == nullptr) content = text_in(content, "content");
    Entries entries = {{"role", role}, {"content", content}};
    for (const auto& [name, value] : *message.entries()) {
      if (name != "role" && name != "from" && name != "content" && name != "value")
        entries.emplace_back(name, value);
    }
    const bool unweighted = message.find("weight") == int64_t{0};  // as in OpenAI's files
    chat.turns.push_back({std::move(entries), may_train && role == "assistant" && !unweighted});
  }
}

void add_alpaca_turns(Conversation& chat, const Value& record) {
  if (record.find("history").truthy()) {
    for (const Value& pair : list_in(record.find("history"), "history")) {
      if (list_in(pair, "history").size() != 2)
        throw InputError("each item of \"history\" must be a question and an answer");
      chat.turns.push_back(turn_of("user", text_in((*pair.list())[0], "history")));
      chat.turns.push_back(turn_of("assistant", text_in((*pair.list())[1], "history")));
    }
  }
  std::string question = text_in(record.find("instruction"), "instruction");
  const Value input = first_of(record, {"input", "context"});
  if (input.defined() && input != Value("")) question += "\n" + text_in(input, "input");
  chat.turns.push_back(turn_of("user", question));
  chat.turns.push_back(
      turn_of("assistant", text_in(first_of(record, {"output", "response"}), "output")));
}

// Some datasets keep the list as JSON in a string.
Value tools_in(const Value& record) {
  const Value tools = record.find("tools");
  if (!tools.truthy()) return nullptr;
  if (tools.string() == nullptr) return list_in(tools, "tools");
  parse_json(*tools.string(), {"\"tools\""});
  return Value::from_json(*tools.string());
}

}  // namespace

std::optional<Conversation> conversation_in(const Value& record) {
  const Value fields = tidied(record);
  Conversation chat;
  if (const Value messages = first_of(fields, {"messages", "conversations"}); messages.defined()) {
    add_turns(chat, messages, fields.find("messages").defined() ? "messages" : "conversations");
  } else if (fields.find("prompt").list() != nullptr) {
    add_turns(chat, fields.find("prompt"), "prompt", /*may_train=*/false);
    add_turns(chat, fields.find("completion"), "completion");
  } else if (fields.find("instruction").defined()) {
    add_alpaca_turns(chat, fields);
  } else {
    return std::nullopt;
  }
  if (chat.turns.empty()) throw InputError("this chat has no messages");
  if (fields.find("system").truthy() && chat.turns.front().message.find("role") != Value("system"))
    chat.turns.insert(chat.turns.begin(),
                      turn_of("system", text_in(fields.find("system"), "system")));
  chat.tools = tools_in(fields);
  return chat;
}

}  // namespace zerotrain
