#include "text/chat/turn.h"

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <utility>

#include "core/json.h"
#include "text/chat/turn_text.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace zerotrain {
namespace {

using jinja::Entries;
using jinja::Value;

constexpr std::array kReasoningKeys = {"reasoning_content", "thinking", "reasoning"};
constexpr std::array kReadKeys = {"role",  "from",       "content",
                                  "value", "tool_calls", "function_call"};

bool is_among(const auto& words, std::string_view word) {
  return std::ranges::find(words, word) != std::end(words);
}

std::string role_named(const std::string& given) {
  static const std::map<std::string, std::string> kRoles = {
      {"system", "system"},       {"developer", "developer"},
      {"user", "user"},           {"human", "user"},
      {"assistant", "assistant"}, {"gpt", "assistant"},
      {"model", "assistant"},     {"bot", "assistant"},
      {"tool_call", "assistant"}, {"function_call", "assistant"},
      {"tool", "tool"},           {"observation", "tool"},
      {"function", "tool"},       {"function_response", "tool"},
      {"tool_response", "tool"},  {"ipython", "ipython"}};
  const auto role = kRoles.find(given);
  // An unknown role is refused, since a template would drop the turn or the loss would skip it.
  if (role == kRoles.end())
    throw InputError("the role {} is unknown; use system, user, assistant or tool", excerpt(given));
  return role->second;
}

ToolCall read_tool_call(const Value& given) {
  const Value function = given.find("function").truthy() ? given.find("function") : given;
  ToolCall call{.name = text_in(function.find("name"), "name"), .given = given};
  const Value arguments = first_of(function, {"arguments", "parameters", "args", "input"});
  const bool has_none = !arguments.defined() || arguments.is_none() || arguments == Value("");
  call.arguments = has_none ? Entries() : unquoted(arguments, "arguments");
  if (!has_none && arguments.string() != nullptr) call.arguments_text = *arguments.string();
  return call;
}

// `given` is one tool call or a list of them, perhaps as JSON in a string.
void add_tool_calls(Turn& turn, const Value& given, std::string_view key) {
  const Value tool_calls = unquoted(given, key);
  for (const Value& call :
       tool_calls.list() != nullptr ? *tool_calls.list() : jinja::List{tool_calls})
    turn.tool_calls.push_back(read_tool_call(call));
}

// Adds tool calls from a form that has no "tool_calls", and wraps each as that list would have it.
void add_bare_tool_calls(Turn& turn, const Value& given, std::string_view key) {
  const size_t before = turn.tool_calls.size();
  add_tool_calls(turn, given, key);
  for (ToolCall& call : std::span(turn.tool_calls).subspan(before)) {
    if (!call.given.find("function").defined())
      call.given = Entries{{"type", "function"}, {"function", call.given}};
  }
}

bool is_on(const Value& flag, std::string_view key) {
  const std::string word = lowercase(jinja::to_text(flag));
  if (word == "true" || word == "1" || word == "1.0") return true;
  if (word == "false" || word == "0" || word == "0.0") return false;
  throw InputError(
      "a turn's \"{}\" is {}, and a turn is either trained or not. Make it 0 or 1, or remove it",
      key, excerpt(word));
}

bool is_to_be_trained(const Value& message) {
  for (const char* key : {"train_detail", "training_detail"}) {
    if (message.find(key).truthy())
      throw InputError("\"{}\" is not implemented, since a turn is trained whole. Remove it", key);
  }
  const auto says = [&](bool wanted) {
    return [&message, wanted](const char* key) {
      return message.find(key).defined() && is_on(message.find(key), key) == wanted;
    };
  };
  constexpr std::array kTrains = {"weight", "loss",     "loss_weight", "loss_mask",     "learn",
                                  "train",  "training", "trainable",   "step_loss_mask"};
  return lowercase(jinja::to_text(message.find("label"))) != "false" &&
         std::ranges::none_of(kTrains, says(false)) &&
         std::ranges::none_of(std::array{"masked", "mask"}, says(true));
}

void add_part(Turn& turn, const Value& given) {
  const Value part = given.string() != nullptr ? Entries{{"text", given}} : tidied(given);
  const std::string type =
      part.find("type").defined() ? text_in(part.find("type"), "type") : "text";
  const Value body = first_of(part, {"text", "value", "content", type.c_str()});
  if (turn.is_assistant() && !is_to_be_trained(part)) {
    throw InputError(
        "a part of a turn is marked as not to be trained, and a turn is trained whole. Move the "
        "mark to the turn, or remove it");
  }
  if (type == "text" || type == "input_text" || type == "output_text") {
    turn.content += text_in(body, "text");
  } else if (turn.is_assistant() && is_among(kReasoningKeys, type)) {
    turn.reasoning += text_in(body, type);
  } else if (turn.is_assistant() && type == "tool_call") {
    add_bare_tool_calls(turn, body, type);
  } else if (type == "tool_use" || type == "tool_result") {
    throw InputError(
        "a turn has a part of the type {}. Write tool calls as the assistant's \"tool_calls\", and "
        "each result as a turn whose role is tool",
        type);
  } else {
    throw InputError(
        "a turn of the {} has a part of the type {}, and zerotrain trains on text alone. Remove "
        "the part, or the record",
        turn.role, excerpt(type));
  }
}

bool is_part(const Value& item) {
  return item.find("type").string() != nullptr &&
         (first_of(item, {"text", "value", "content"}).defined() ||
          jinja::to_text(item.find("type")).find("image") != std::string::npos);
}

void read_content(Turn& turn, const Value& content) {
  const bool is_result = turn.role == "tool" || turn.role == "ipython";
  const jinja::List* parts = content.list();
  if (is_result && content.string() == nullptr &&
      (parts == nullptr || parts->empty() || !std::ranges::all_of(*parts, is_part))) {
    turn.content = jinja::to_json(content);
  } else if (parts != nullptr) {
    for (const Value& part : *parts) add_part(turn, part);
  } else {
    turn.content = text_in(content, "content");
  }
}

void find_reasoning_in_content(Turn& turn) {
  const size_t close = turn.content.find(kThinkClose);
  if (close == std::string::npos || !turn.reasoning.empty()) return;
  std::string_view reasoning = trimmed(std::string_view(turn.content).substr(0, close));
  if (reasoning.starts_with(kThinkOpen)) reasoning.remove_prefix(kThinkOpen.size());
  turn.reasoning = trimmed(reasoning);
  const std::string_view after = std::string_view(turn.content).substr(close + kThinkClose.size());
  turn.text_begin = turn.content.size() - jinja::strip_left(after).size();
}

// In ShareGPT's form the tool call is the content, perhaps after reasoning.
void take_tool_calls_from_content(Turn& turn, const std::string& key) {
  add_bare_tool_calls(turn, std::string(turn.text()), key);
  turn.content.resize(turn.text_begin);
  turn.null_content = turn.content.empty();
}

}  // namespace

Turn read_turn(const Value& given) {
  const Value message = tidied(given);
  const std::string role = lowercase(text_in(first_of(message, {"role", "from"}), "role"));
  Turn turn{.role = role_named(role)};
  const Value content = first_of(message, {"content", "value", "refusal"});
  turn.null_content = !content.defined();
  if (content.defined()) read_content(turn, content);

  for (const auto& [key, value] : *message.entries()) {
    if (turn.is_assistant() && is_among(kReasoningKeys, key) && value.string() != nullptr) {
      if (!turn.reasoning.empty() || trimmed(*value.string()).empty()) continue;
      turn.reasoning = *value.string();
      turn.reasoning_key = key;
    } else if (!is_among(kReadKeys, key)) {
      turn.other_fields.emplace_back(key, value);
    }
  }
  if (turn.is_assistant()) {
    find_reasoning_in_content(turn);
    if (const Value tool_calls = message.find("tool_calls"); tool_calls.truthy())
      add_tool_calls(turn, tool_calls, "tool_calls");
    if (const Value call = message.find("function_call"); call.truthy())
      add_bare_tool_calls(turn, call, "function_call");
    if (role.ends_with("_call") && turn.tool_calls.empty())
      take_tool_calls_from_content(turn, role);
    turn.trained = is_to_be_trained(message);
  }
  const bool needs_content =
      turn.role == "user" ||
      (turn.is_assistant() && turn.tool_calls.empty() && turn.reasoning.empty());
  if (turn.null_content && needs_content) text_in(content, "content");
  return turn;
}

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
    throw InputError("\"{}\" must be a list, not {}", key,
                     value.defined() ? value.description() : "missing");
  return *value.list();
}

// Accepts a number too, because a spreadsheet saves the answer "42" as one.
std::string text_in(const Value& value, std::string_view key) {
  if (value.string() == nullptr && !value.number())
    throw InputError("\"{}\" must be a string, not {}", key,
                     value.defined() ? value.description() : "missing");
  return jinja::to_text(value);
}

Value unquoted(const Value& value, std::string_view key) {
  if (value.string() == nullptr) return value;
  if (!Json::accept(*value.string()))
    throw InputError("\"{}\" must be JSON, but is {}", key, excerpt(*value.string()));
  return Value::from_json(*value.string());
}

}  // namespace zerotrain
