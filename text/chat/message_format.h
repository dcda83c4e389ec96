// Chat templates disagree about the form of a message. A MessageFormat is one such form. A chat is
// rendered in the first format in which its template loses nothing.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/chat/chat_template.h"
#include "text/chat/conversation.h"

namespace zerotrain {

struct MessageFormat {
  enum class ToolCalls : uint8_t {
    kAsGiven,
    kInFull,  // under "function", with a type, and ids of the nine characters that Mistral wants
    kFlat,
  };

  ToolCalls tool_calls = ToolCalls::kAsGiven;
  bool arguments_as_text = false;
  bool swaps_null_and_empty = false;  // swaps null and "" as the content beside tool calls
  bool content_as_parts = false;
  std::string reasoning_key;       // the field for reasoning; empty leaves it where it was given
  bool inserts_reasoning = false;  // puts back the reasoning that the template strips
};

// Lists the formats that make a difference to this chat, starting with the one it was given in.
std::vector<MessageFormat> message_formats_of(const Conversation& chat,
                                              const ChatTemplate& chat_template);

// The messages and variables that a chat template is given.
struct TemplateInput {
  jinja::List messages;
  jinja::Entries variables;
};

TemplateInput format_chat(const Conversation& chat, const MessageFormat& message_format,
                          const ChatTemplate& chat_template);
jinja::Value format_turn(const Turn& turn, const MessageFormat& message_format,
                         const ChatTemplate& chat_template);

// Whether the template expected another message format. The signs are that it printed Python's None
// or a Python dictionary, or that it quoted JSON text.
bool is_misread(const Turn& turn, const MessageFormat& message_format, std::string_view answer);

}  // namespace zerotrain
