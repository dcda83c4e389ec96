// Cutting an assistant's answer out of the rendering of a chat that ends with it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/chat/chat_template.h"
#include "text/chat/turn.h"
#include "text/tokenizer/tokenizer.h"

namespace zerotrain {

struct Answer {
  std::string text;
  std::optional<int32_t> end_token;  // its last, if the template ends it with a special token
};

// `written` is what the template wrote for the turn, and `trailer` what it wrote after all turns.
Answer through_end_token(std::string_view written, std::string_view trailer, const Turn& turn,
                         const Tokenizer& tokenizer);

// What is left to write of a turn after `opening`, the generation prompt, which the template did
// not start it with.
std::string after_opening(std::string_view written, std::string_view opening, const Turn& turn,
                          const ChatTemplate& format);

// Many prompts open the thoughts, or close them at once to turn thinking off.
enum class Thinking : uint8_t { kNotBegun, kOpen, kClosed };
Thinking thinking_after(std::string_view opening, const ChatTemplate& format);

// For a template that knows the marks around thoughts, but strips them even from the last turn.
// Nothing if it does not know any.
std::optional<std::string> with_thoughts(std::string_view answer, const Turn& turn,
                                         Thinking thinking, const ChatTemplate& format);

}  // namespace zerotrain
