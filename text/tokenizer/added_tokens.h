#pragma once

#include <functional>
#include <map>

#include "text/tokenizer/bpe.h"
#include "text/tokenizer/text_pattern.h"

namespace zerotrain {

// Tokens that are matched whole, before the text around them is split into words.
class AddedTokens {
 public:
  using Between = std::function<void(std::string_view text, TextPlace place)>;

  // `text` is the token's content, as it would appear in the text that `split` is given.
  void add(const std::string& text, const Json& description);

  // Appends the tokens' ids, and calls `between` for the text around them.
  void split(std::string_view text, TextPlace place, TokenIds& ids, const Between& between) const;

 private:
  struct Token {
    int32_t id;
    bool takes_space_before;
    bool takes_space_after;
    bool whole_word;
  };
  using Tokens = std::map<std::string, Token, std::less<>>;

  Tokens::const_iterator longest_at_start(std::string_view text) const;

  Tokens tokens_;
  std::array<bool, 256> first_bytes_{};
};

}  // namespace zerotrain
