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

// With trim_blocks and lstrip_blocks, as transformers sets them. The last token is kEnd. Throws
// InputError that starts with the line.
std::vector<Token> tokens_of(std::string_view source);

}  // namespace zerotrain::jinja
