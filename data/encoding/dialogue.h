// An interactive chat with a model.
#pragma once

#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace zerotrain {

// Keeps a reference to the tokenizer. The constructor and the methods throw InputError.
class Dialogue {
 public:
  Dialogue(const ChatTemplateOptions& options, const Tokenizer& tokenizer,
           const std::optional<std::string>& system);

  // The token with which the template ends an assistant's turn.
  std::optional<int32_t> end_of_turn() const;

  // Adds a user's message, and returns the prompt for its answer.
  TokenIds ask(const std::string& message);
  void add_answer(std::string_view text);

 private:
  void add(const char* role, std::string_view text);

  ChatTemplate chat_template_;
  const Tokenizer& tokenizer_;
  std::optional<std::string> system_;
  jinja::List messages_;
};

}  // namespace zerotrain
