#pragma once

#include <cstdint>
#include <optional>

#include "data/chat/chat_template.h"
#include "data/chat/conversation.h"
#include "data/encoded_record.h"
#include "data/tokenizer/tokenizer.h"

namespace zerotrain {

// Samples in which each trained turn is a target once, after the prompt that inference gives it.
// Turns share a sample as long as each prompt continues the text so far. `eos` ends an answer that
// the template does not. Throws InputError if the template has no way to write all of the chat.
EncodedRecord encode_chat(const Conversation& chat, const ChatTemplate& format,
                          const Tokenizer& tokenizer, std::optional<int32_t> eos);

}  // namespace zerotrain
