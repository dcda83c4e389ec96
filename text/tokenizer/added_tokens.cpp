#include "text/tokenizer/added_tokens.h"

#include "text/unicode.h"

namespace zerotrain {
namespace {

constexpr size_t kLongestToken = 4096;

bool is_in(const Regex& characters, std::string_view text, size_t at) {
  return at < text.size() && characters.matches_start_of(text.substr(character_start(text, at)));
}

// Whether the character that contains byte `at` is white space.
bool is_space(std::string_view text, size_t at) {
  static const Regex kSpace(R"(\p{White_Space})", "");
  return is_in(kSpace, text, at);
}

// Uses Unicode's word characters, as `tokenizers` does. PCRE2's \w has other numbers, and no marks.
bool is_word_character(std::string_view text, size_t at) {
  static const Regex kWord(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])", "");
  return is_in(kWord, text, at);
}

}  // namespace

void AddedTokens::add(const std::string& text, const Json& description) {
  if (text.empty()) return;
  if (text.size() > kLongestToken)
    throw InputError("an added token has more than {} bytes", kLongestToken);
  tokens_[text] = {token_id(description.at("id")), description.value("lstrip", false),
                   description.value("rstrip", false), description.value("single_word", false)};
  first_bytes_[static_cast<unsigned char>(text[0])] = true;
}

// A token that is a prefix of the text does not sort after the text. If the last such token in the
// order is no prefix, the search repeats on the prefix that it shares with the text.
AddedTokens::Tokens::const_iterator AddedTokens::longest_at_start(std::string_view text) const {
  for (auto after = tokens_.upper_bound(text); after != tokens_.begin();
       after = tokens_.upper_bound(text)) {
    const auto last = std::prev(after);
    if (text.starts_with(last->first)) return last;
    text = text.substr(0, std::ranges::mismatch(text, last->first).in1 - text.begin());
  }
  return tokens_.end();
}

void AddedTokens::split(std::string_view text, TextPlace place, TokenIds& ids,
                        const Between& between) const {
  size_t done = 0;
  const auto pass_on_up_to = [&](size_t end) {
    if (end > done)
      between(text.substr(done, end - done), done == 0 ? place : TextPlace::kAfterSplit);
  };
  for (size_t at = 0; at < text.size();) {
    const auto found = first_bytes_[static_cast<unsigned char>(text[at])]
                           ? longest_at_start(text.substr(at))
                           : tokens_.end();
    size_t begin = std::exchange(at, at + (found == tokens_.end() ? 1 : found->first.size()));
    if (found == tokens_.end()) continue;
    const Token& token = found->second;
    if (token.whole_word && (is_word_character(text, begin - 1) || is_word_character(text, at)))
      continue;
    while (token.takes_space_before && begin > done && is_space(text, begin - 1)) --begin;
    pass_on_up_to(begin);
    ids.push_back(token.id);
    done = token.takes_space_after ? std::max(done, at) : at;
    while (token.takes_space_after && is_space(text, done)) ++done;
  }
  pass_on_up_to(text.size());
}

}  // namespace zerotrain
