// An exchange is an assistant's turn as inference sees it. Its prompt is the template applied to
// the earlier turns, with the generation prompt. Its answer is what the template writes for the
// turn when that turn is the last.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "text/chat/answer.h"
#include "text/chat/message_format.h"
#include "text/chat/turn_text.h"

namespace zerotrain {

struct Exchange {
  std::string prompt;
  Answer answer;
  jinja::Rendering rendering;  // the chat up to and including this turn
};

// The template ran, but part of the chat is missing from its output.
struct LostInTemplate : InputError {
  using InputError::InputError;
};

// Renders a chat in one message format. The methods throw InputError.
class ChatWriter {
 public:
  using Places = std::span<const size_t>;  // the indices of the turns to render, in order

  // Keeps references to all four arguments.
  ChatWriter(const Conversation& chat, const MessageFormat& message_format,
             const ChatTemplate& chat_template, const Tokenizer& tokenizer);

  const std::vector<Turn>& turns() const { return chat_.turns; }
  Places first_turns(size_t count) const { return Places(all_).first(count); }

  jinja::Rendering render(Places places, bool add_generation_prompt) const;

  // The last turn must be an assistant's. Checks that the answer holds all of that turn, and that
  // the prompt holds the turns since the assistant's previous one.
  Exchange exchange(Places places) const;

 private:
  jinja::List messages_at(Places places) const;
  jinja::Rendering prompt_of(Places history, const jinja::Rendering& with_turn) const;
  std::string opening_of(Places history, const jinja::Rendering& prompt,
                         const jinja::Rendering& with_turn) const;
  Answer answer_after(const jinja::Rendering& prompt, const jinja::Rendering& with_turn,
                      Places places) const;
  Thinking thinking_in(const jinja::Rendering& prompt, Places history) const;
  void check_answer(Answer& answer, const jinja::Rendering& prompt, Places places) const;
  bool writes(TurnPart part, Turn turn, Places places) const;
  void check_prompt(const jinja::Rendering& prompt, Places history) const;

  const Conversation& chat_;
  const MessageFormat& message_format_;
  const ChatTemplate& chat_template_;
  const Tokenizer& tokenizer_;
  TemplateInput input_;
  std::vector<size_t> all_;
};

}  // namespace zerotrain
