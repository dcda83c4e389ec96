// One message of a chat, in whichever of the usual forms it was saved.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace zerotrain {

struct ToolCall {
  std::string name;
  jinja::Value arguments;
  std::string arguments_text;  // set if the arguments were given as JSON in a string
  jinja::Value given;          // the whole tool call as the record has it, with its id
};

struct Turn {
  std::string role;
  std::string content;
  bool null_content = false;
  // The content may start with reasoning, up to a "</think>". The text is what follows.
  size_t text_begin = 0;
  std::string reasoning;
  std::string reasoning_key;  // the field that held the reasoning, if one did
  std::vector<ToolCall> tool_calls;
  jinja::Entries other_fields;
  bool trained = false;

  bool is_assistant() const { return role == "assistant"; }
  bool is_instruction() const { return role == "system" || role == "developer"; }
  std::string_view text() const { return std::string_view(content).substr(text_begin); }
};

// The functions below throw InputError.

Turn read_turn(const jinja::Value& given);

// Returns the object with its keys in lower case, and without its null fields.
jinja::Value tidied(const jinja::Value& object);
// Returns the value of the first of `keys` that the object has, or an undefined value.
jinja::Value first_of(const jinja::Value& object, std::initializer_list<const char*> keys);
const jinja::List& list_in(const jinja::Value& value, std::string_view key);
std::string text_in(const jinja::Value& value, std::string_view key);
// Parses a string as JSON, since tables keep lists and objects that way. Other values pass through.
jinja::Value unquoted(const jinja::Value& value, std::string_view key);

}  // namespace zerotrain
