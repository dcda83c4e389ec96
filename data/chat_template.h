#pragma once

#include "data/conversation.h"
#include "data/jinja/template.h"
#include "data/tokenizer.h"

namespace zerotrain {

// "chatml", or a file that holds a template.
std::string read_chat_template(const std::string& name_or_file);

struct EncodedChat {
  TokenIds tokens;
  TokenIds labels;
  // The special token that closes the last turn, if that is trained and the template has one.
  std::optional<int32_t> end_of_turn;
};

// A model's chat template, with the special tokens that it may name. Throws InputError.
class ChatTemplate {
 public:
  // `source` takes the place of the model's own. `now` is what it takes for the time.
  ChatTemplate(const Path& model_folder, const std::optional<std::string>& source, std::time_t now);

  bool reads_clock() const { return reads_clock_; }

  // As transformers' apply_chat_template.
  std::string render(const Conversation& chat, bool add_generation_prompt = false) const;

  // Only the trained turns, and the tokens that end them, get labels.
  EncodedChat encode(const Conversation& chat, const Tokenizer& tokenizer) const;

 private:
  Range bytes_of_turn(const Conversation& chat, size_t turn, std::string_view text) const;

  std::string origin_;
  std::time_t now_;
  bool reads_clock_ = false;
  std::optional<jinja::Template> plain_;
  std::optional<jinja::Template> with_tools_;
  jinja::Entries special_tokens_;
};

}  // namespace zerotrain
