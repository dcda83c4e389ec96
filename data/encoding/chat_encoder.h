#pragma once

#include <cstdint>
#include <optional>

#include "data/encoding/encoded_record.h"
#include "text/chat/chat_template.h"
#include "text/chat/conversation.h"
#include "text/tokenizer/tokenizer.h"

namespace zerotrain {

// Samples in which each trained turn is a target once, after the prompt that inference gives it.
// Turns share a sample as long as each prompt continues the text so far. `eos` ends an answer that
// the template does not. Throws InputError if the template has no way to write all of the chat.
EncodedRecord encode_chat(const Conversation& chat, const ChatTemplate& format,
                          const Tokenizer& tokenizer, std::optional<int32_t> eos);

}  // namespace zerotrain
