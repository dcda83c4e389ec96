#pragma once

#include <ctime>
#include <optional>
#include <string>

#include "data/data_options.h"
#include "data/jinja/template.h"

namespace zerotrain {

// "chatml", or a file that holds a template.
std::string read_chat_template(const std::string& name_or_file);

// A model's chat template, with the special tokens and the variables that it may name. Throws
// InputError.
class ChatTemplate {
 public:
  explicit ChatTemplate(const DataOptions& options);

  // "the chat template of ...", for messages.
  const std::string& origin() const { return origin_; }
  bool mentions(std::string_view word) const { return source_.find(word) != std::string::npos; }

  // As transformers' apply_chat_template, with a span for each message. `variables` are the chat's
  // own, such as "tools".
  jinja::Rendering render(const jinja::List& messages, const jinja::Entries& variables,
                          bool add_generation_prompt) const;

 private:
  std::string origin_;
  std::time_t now_;
  std::string source_;
  std::optional<jinja::Template> plain_;
  std::optional<jinja::Template> with_tools_;
  jinja::Entries variables_;  // "tools" is the first
};

}  // namespace zerotrain
