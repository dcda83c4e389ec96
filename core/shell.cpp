#include "core/shell.h"

#include "core/regex.h"

namespace zerotrain {

std::string shell_word(std::string_view text) {
  if (is_ascii_match(text, R"([\w./-]+)")) return std::string(text);
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return word + "'";
}

}  // namespace zerotrain
