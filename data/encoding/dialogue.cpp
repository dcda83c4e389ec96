#include "data/encoding/dialogue.h"

#include "data/encoding/chat_encoder.h"
#include "text/chat/turn_text.h"
#include "text/unicode.h"

namespace zerotrain {

Dialogue::Dialogue(const ChatTemplateOptions& options, const Tokenizer& tokenizer,
                   const std::optional<std::string>& system)
    : chat_template_(options), tokenizer_(tokenizer), system_(system) {
  if (!system) return;
  if (first_invalid_utf8(*system)) throw InputError("--system is not UTF-8 text");
  add("system", *system);
}

void Dialogue::add(const char* role, std::string_view text) {
  messages_.emplace_back(jinja::Entries{{"role", role}, {"content", std::string(text)}});
}

std::optional<int32_t> Dialogue::end_of_turn() const {
  return end_of_answers(chat_template_, tokenizer_);
}

TokenIds Dialogue::ask(const std::string& message) {
  if (first_invalid_utf8(message)) throw InputError("the message is not UTF-8 text");
  add("user", message);
  const std::string prompt =
      chat_template_.render(messages_, {}, /*add_generation_prompt=*/true).text;
  if (system_ && !find_words(prompt, *system_))
    throw InputError("{} has no place for a system message. Leave out --system",
                     chat_template_.origin());
  return tokenizer_.encode(prompt, /*add_special_tokens=*/false);
}

// The text before the answer's last inner special token is reasoning or a channel's name, and is
// dropped. A truncated answer may end inside a UTF-8 character.
void Dialogue::add_answer(std::string_view text) {
  const std::string whole = as_valid_utf8(text);
  int64_t begin = 0;
  for (const Tokenizer::Added& token : tokenizer_.added_in(whole)) {
    if (token.special && !trimmed(whole.substr(token.bytes.end)).empty()) begin = token.bytes.end;
  }
  add("assistant", whole.substr(begin));
}

}  // namespace zerotrain
