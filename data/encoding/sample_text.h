#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/encoding/encoded_record.h"
#include "text/chat/answer.h"

namespace zerotrain {

// The text of one sample, and the answers in it.
class SampleText {
 public:
  const std::string& text() const { return text_; }

  // Whether an answer can be added whose prompt starts with the text so far, and has this size.
  bool can_add_after(size_t prompt_size) const;

  // `prompt` and `longer` must start with the text so far.
  void add(std::string_view prompt, const Answer& answer);
  void extend_to(std::string_view longer) { text_ += longer.substr(text_.size()); }

  // No token crosses from a prompt into its answer, since none does at inference. An answer that
  // has no end token gets `eos` as the label after it, which leaves the later prompts as they are.
  LabelledTokens tokenize(const Tokenizer& tokenizer, std::optional<int32_t> eos) const;

 private:
  struct Target {
    Range bytes;
    bool has_end_token;
  };

  std::string text_;
  std::vector<Target> targets_;
};

}  // namespace zerotrain
