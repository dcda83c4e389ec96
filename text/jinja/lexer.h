#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace zerotrain::jinja {

struct Token {
  enum class Kind : uint8_t { kText, kName, kNumber, kString, kSymbol, kEnd };

  Kind kind = Kind::kEnd;
  std::string text;  // a tag's brackets are symbols, and a string's escapes are resolved
  int line = 1;
};

// Lexes with trim_blocks and lstrip_blocks on, as transformers sets them. The last token is kEnd.
// Throws InputError, whose message starts with the line number.
std::vector<Token> tokens_of(std::string_view source);

}  // namespace zerotrain::jinja
