// Extracts an assistant's answer from the rendering of a chat that ends with that answer.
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
  std::optional<int32_t> end_token;  // set if the template ends the answer with a special token
};

// Returns the answer up to and including its end token. `written` is what the template wrote for
// the turn, and `trailer` is what it wrote after all turns.
Answer through_end_token(std::string_view written, std::string_view trailer, const Turn& turn,
                         const Tokenizer& tokenizer);

// Returns what the model must write for a turn after `opening`, the generation prompt, in the case
// that the template did not start the turn with `opening`.
std::string after_opening(std::string_view written, std::string_view opening, const Turn& turn,
                          const ChatTemplate& chat_template);

// Many generation prompts open the reasoning, or close it at once to turn thinking off.
enum class Thinking : uint8_t { kNotBegun, kOpen, kClosed };
Thinking thinking_after(std::string_view opening, const ChatTemplate& chat_template);

// Puts the turn's reasoning back into an answer, for a template that strips reasoning even from the
// last turn. Returns nothing if the template knows no reasoning tags, or the reasoning is closed
// already.
std::optional<std::string> with_reasoning(std::string_view answer, const Turn& turn,
                                          Thinking thinking, const ChatTemplate& chat_template);

}  // namespace zerotrain
