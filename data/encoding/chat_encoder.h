#pragma once

#include <cstdint>
#include <optional>

#include "data/encoding/encoded_record.h"
#include "text/chat/chat_template.h"
#include "text/chat/conversation.h"
#include "text/tokenizer/tokenizer.h"

namespace zerotrain {

// Encodes a chat as samples in which each trained turn is a target once, after the prompt that it
// would have at inference. Turns share a sample as long as each prompt continues the text so far.
// `eos` ends an answer that the template gives no end token. Throws InputError if the template
// cannot render all of the chat in any message format.
EncodedRecord encode_chat(const Conversation& chat, const ChatTemplate& chat_template,
                          const Tokenizer& tokenizer, std::optional<int32_t> eos);

// The same checks, but the result is one sample: the whole chat as the template renders it, with
// every token a target.
EncodedRecord encode_whole_chat(const Conversation& chat, const ChatTemplate& chat_template,
                                const Tokenizer& tokenizer, std::optional<int32_t> eos);

// The prompt for the assistant's next turn, as training would have it. Throws as `encode_chat`
// does.
TokenIds encode_chat_prompt(Conversation chat, const ChatTemplate& chat_template,
                            const Tokenizer& tokenizer);

// The token with which the template ends an assistant's turn.
std::optional<int32_t> end_of_answers(const ChatTemplate& chat_template,
                                      const Tokenizer& tokenizer);

}  // namespace zerotrain
