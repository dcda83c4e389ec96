// Preference records whose answers are turns of a chat.
#pragma once

#include <array>

#include "text/chat/conversation.h"

namespace zerotrain {

// The fields in which ms-swift and OpenAI keep the rejected answer. Such records are always chats.
inline constexpr std::array kOtherRejectedFields = {"rejected_response", "rejected_messages",
                                                    "non_preferred_output"};

// Returns the chat with its "chosen" answer, and the chat with its "rejected" answer. The turns
// that both start with are not trained. Throws InputError.
std::array<Conversation, 2> preference_in(const jinja::Value& record);

}  // namespace zerotrain
