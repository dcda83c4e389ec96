// Preference records whose answers are turns of a chat.
#pragma once

#include <array>

#include "text/chat/conversation.h"

namespace zerotrain {

// Under which ms-swift and OpenAI have the rejected answer. Their records are always chats.
inline constexpr std::array kOtherRejectedFields = {"rejected_response", "rejected_messages",
                                                    "non_preferred_output"};

// The chat with its "chosen" answer, and with its "rejected" one. The turns that both have are not
// trained. Throws InputError.
std::array<Conversation, 2> preference_in(const jinja::Value& record);

}  // namespace zerotrain
