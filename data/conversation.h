// Chats, in the forms that datasets have them.
#pragma once

#include "data/jinja/value.h"

namespace zerotrain {

struct Turn {
  jinja::Value
      message;  // "role", "content", and whatever else the record had, such as "tool_calls"
  bool trained = false;
};

struct Conversation {
  std::vector<Turn> turns;
  jinja::Value tools = nullptr;
};

// From "messages", ShareGPT's "conversations", lists under "prompt" and "completion", or Alpaca's
// "instruction". Nothing if the record has none of them. Throws InputError.
std::optional<Conversation> conversation_in(const jinja::Value& record);

}  // namespace zerotrain
