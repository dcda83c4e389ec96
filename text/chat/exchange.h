// An assistant's turn as inference sees it. Its prompt is the template applied to the turns before
// it, with the generation prompt. Its answer is what the template writes for it when it is the
// last.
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
  jinja::Rendering rendering;  // of the chat that ends with this turn
};

// The template ran, but something of the chat is not in what it wrote.
struct LostInTemplate : InputError {
  using InputError::InputError;
};

// A chat in one spelling. Its methods throw InputError.
class ChatWriter {
 public:
  using Places = std::span<const size_t>;  // of the turns to write, in their order

  // It keeps these by reference.
  ChatWriter(const Conversation& chat, const MessageFormat& spelling, const ChatTemplate& format,
             const Tokenizer& tokenizer);

  const std::vector<Turn>& turns() const { return chat_.turns; }
  Places first_turns(size_t count) const { return Places(all_).first(count); }

  jinja::Rendering render(Places places, bool add_generation_prompt) const;

  // The last turn must be an assistant's. Checks that it is all in its answer, and that the turns
  // since the assistant's last are in its prompt.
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
  const MessageFormat& spelling_;
  const ChatTemplate& format_;
  const Tokenizer& tokenizer_;
  SpelledChat spelled_;
  std::vector<size_t> all_;
};

}  // namespace zerotrain
