#pragma once

#include <ctime>
#include <optional>
#include <string>

#include "text/companion_files.h"
#include "text/jinja/template.h"

namespace zerotrain {

// Returns a template's source. The argument is "chatml", or a file that holds a template.
std::string read_chat_template(const std::string& name_or_file);

struct ChatTemplateOptions {
  CompanionFiles model_files;
  std::optional<std::string> source;  // replaces the model's own template
  std::string variables = "{}";       // a JSON object
  int64_t clock = 0;                  // the time that the template may print, in Unix seconds
};

// A model's chat template, with the special tokens and the variables that it may name. Throws
// InputError.
class ChatTemplate {
 public:
  explicit ChatTemplate(const ChatTemplateOptions& options);

  // Where the template came from, for error messages: "the chat template of ...", or the flag.
  const std::string& origin() const { return origin_; }
  bool mentions(std::string_view word) const { return source_.find(word) != std::string::npos; }

  // Renders as transformers' apply_chat_template does, and gives a span for each message.
  // `variables` are the chat's own, such as "tools".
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
