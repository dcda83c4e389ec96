#include "data/encoding/sample_text.h"

#include <algorithm>
#include <utility>

#include "text/chat/turn_text.h"
#include "text/jinja/strings.h"
#include "zerotrain/tokens.h"

namespace zerotrain {
namespace {

struct AnswerAndContext {
  TokenIds tokens;
  int64_t targets;
};

// An answer and the context after it are tokenised together, as they are in the next prompt. The
// answer's last token may include white space from the context, but nothing else.
AnswerAndContext tokenize_answer(std::string_view both, size_t answer_size, const TokenIds& before,
                                 const Tokenizer& tokenizer) {
  TokenIds together = tokenizer.encode_after(before, both);
  if (answer_size == both.size()) return {together, std::ssize(together)};
  const std::string_view context = both.substr(answer_size);
  for (const size_t size : {answer_size, both.size() - jinja::strip_left(context).size()}) {
    const TokenIds answer = tokenizer.encode_after(before, both.substr(0, size));
    if (std::ranges::mismatch(answer, together).in1 == answer.end())
      return {std::move(together), std::ssize(answer)};
  }
  AnswerAndContext apart{tokenizer.encode_after(before, both.substr(0, answer_size))};
  apart.targets = std::ssize(apart.tokens);
  const TokenIds rest = tokenizer.encode_after(apart.tokens, context);
  apart.tokens.insert(apart.tokens.end(), rest.begin(), rest.end());
  return apart;
}

}  // namespace

bool SampleText::can_add_after(size_t prompt_size) const {
  const bool needs_label = !targets_.empty() && !targets_.back().has_end_token;
  return prompt_size >= text_.size() + (needs_label ? 1 : 0);
}

void SampleText::add(std::string_view prompt, const Answer& answer) {
  extend_to(prompt);
  text_ += answer.text;
  targets_.push_back({{std::ssize(prompt), std::ssize(text_)}, answer.end_token.has_value()});
}

LabelledTokens SampleText::tokenize(const Tokenizer& tokenizer, std::optional<int32_t> eos) const {
  const auto begin_of = [&](size_t i) {
    return i < targets_.size() ? targets_[i].bytes.begin : std::ssize(text_);
  };
  LabelledTokens sample{tokenizer.encode_after({}, bytes_in(text_, {0, begin_of(0)}))};
  auto& [tokens, labels] = sample;
  labels.assign(tokens.size(), kIgnoredLabel);
  for (size_t i = 0; i < targets_.size(); ++i) {
    auto [next, targets] = tokenize_answer(bytes_in(text_, {begin_of(i), begin_of(i + 1)}),
                                           targets_[i].bytes.size(), tokens, tokenizer);
    labels.insert(labels.end(), next.begin(), next.begin() + targets);
    if (!targets_[i].has_end_token && eos) {
      if (targets == std::ssize(next)) next.push_back(*eos);
      labels.push_back(*eos);
    }
    tokens.insert(tokens.end(), next.begin(), next.end());
    labels.resize(tokens.size(), kIgnoredLabel);
  }
  return sample;
}

}  // namespace zerotrain
