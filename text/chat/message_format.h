// Templates disagree about the form of a message. A spelling is one such form, and a chat is
// written in the first one of which its template loses nothing.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/chat/chat_template.h"
#include "text/chat/conversation.h"

namespace zerotrain {

struct MessageFormat {
  enum class Calls : uint8_t {
    kAsGiven,
    kInFull,  // under "function", with a type, and ids of the nine characters that Mistral wants
    kFlat,
  };

  Calls calls = Calls::kAsGiven;
  bool arguments_as_text = false;
  bool swaps_null_and_empty = false;  // the content beside calls
  bool content_as_parts = false;
  std::string thoughts_key;       // empty leaves them where they were given
  bool inserts_thoughts = false;  // in an answer, where the template leaves them out
};

// Those that make a difference to this chat, starting with the form in which it was given.
std::vector<MessageFormat> spellings_of(const Conversation& chat, const ChatTemplate& format);

// What a template is given.
struct SpelledChat {
  jinja::List messages;
  jinja::Entries variables;
};

SpelledChat spell(const Conversation& chat, const MessageFormat& spelling,
                  const ChatTemplate& format);
jinja::Value spell(const Turn& turn, const MessageFormat& spelling, const ChatTemplate& format);

// Whether a template took the turn's form for another: it printed Python's None or dictionary, or
// quoted JSON text.
bool is_misread(const Turn& turn, const MessageFormat& spelling, std::string_view answer);

}  // namespace zerotrain
