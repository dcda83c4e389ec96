// Chats, in the forms that datasets have them.
#pragma once

#include <optional>
#include <vector>

#include "text/chat/turn.h"

namespace zerotrain {

struct Conversation {
  std::vector<Turn> turns;
  jinja::List tools;
  jinja::Entries variables;  // the record's "chat_template_kwargs"
};

// Reads a chat from "messages", ShareGPT's "conversations", lists under "prompt" and "completion",
// or Alpaca's "instruction". Returns nothing if the record has none of them. Throws InputError.
std::optional<Conversation> conversation_in(const jinja::Value& record);

}  // namespace zerotrain
