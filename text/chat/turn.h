// One message of a chat, in whichever of the usual forms it was saved.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace zerotrain {

struct Call {
  std::string name;
  jinja::Value arguments;
  std::string arguments_text;  // if they were given as JSON in a string
  jinja::Value given;          // the whole call, with its id
};

struct Turn {
  std::string role;
  std::string content;
  bool null_content = false;
  // The content may start with thoughts, through their "</think>". The text is what follows.
  size_t text_begin = 0;
  std::string thoughts;
  std::string thoughts_key;  // the field that held them, if one did
  std::vector<Call> calls;
  jinja::Entries other_fields;
  bool trained = false;

  bool is_assistant() const { return role == "assistant"; }
  bool is_instruction() const { return role == "system" || role == "developer"; }
  std::string_view text() const { return std::string_view(content).substr(text_begin); }
};

// These throw InputError.

Turn read_turn(const jinja::Value& given);

// With its keys in lower case, and without its null fields.
jinja::Value tidied(const jinja::Value& object);
// Undefined if it has none of them.
jinja::Value first_of(const jinja::Value& object, std::initializer_list<const char*> keys);
const jinja::List& list_in(const jinja::Value& value, std::string_view key);
std::string text_in(const jinja::Value& value, std::string_view key);
// Tables keep lists and objects as JSON in a string.
jinja::Value unquoted(const jinja::Value& value, std::string_view key);

}  // namespace zerotrain
