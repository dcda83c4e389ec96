#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <array>

#include "core/error.h"

namespace zerotrain::jinja {
namespace {

bool continues_character(char byte) { return (byte & 0xC0) == 0x80; }

std::string_view first_character(std::string_view text) {
  size_t size = 1;
  while (size < text.size() && continues_character(text[size])) ++size;
  return text.substr(0, size);
}

std::string_view last_character(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && continues_character(text[start])) --start;
  return text.substr(start);
}

// Returns the character's code point, or a negative number if it is not UTF-8.
int32_t code_of(std::string_view character) {
  int32_t code = -1;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(character.data()), std::ssize(character),
                   &code);
  return code;
}

bool is_among(std::string_view character, std::optional<std::string_view> characters) {
  return characters ? characters->find(character) != std::string_view::npos
                    : is_white_space(character);
}

}  // namespace

std::vector<std::string_view> characters_of(std::string_view text) {
  std::vector<std::string_view> characters;
  while (!text.empty()) text.remove_prefix(characters.emplace_back(first_character(text)).size());
  return characters;
}

std::string character_for(uint32_t code) {
  if (code > 0x10FFFF || !utf8proc_codepoint_valid(static_cast<int32_t>(code)))
    throw InputError("U+{:04X} is not a character", code);
  std::array<uint8_t, 4> bytes{};
  return {bytes.begin(),
          bytes.begin() + utf8proc_encode_char(static_cast<int32_t>(code), bytes.data())};
}

bool is_white_space(std::string_view character) {
  const int32_t code = code_of(character);
  if (code < 0x80) return (code >= 9 && code <= 13) || (code >= 28 && code <= 32);
  const utf8proc_category_t category = utf8proc_category(code);
  return code == 0x85 || category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

std::string_view strip_left(std::string_view text, std::optional<std::string_view> characters) {
  while (!text.empty() && is_among(first_character(text), characters))
    text.remove_prefix(first_character(text).size());
  return text;
}

std::string_view strip_right(std::string_view text, std::optional<std::string_view> characters) {
  while (!text.empty() && is_among(last_character(text), characters))
    text.remove_suffix(last_character(text).size());
  return text;
}

std::vector<std::string_view> split(std::string_view text,
                                    std::optional<std::string_view> separator, int64_t limit) {
  std::vector<std::string_view> parts;
  if (separator) {
    if (separator->empty()) throw InputError("a separator cannot be empty");
    for (size_t at = 0;
         std::ssize(parts) != limit && (at = text.find(*separator)) != std::string_view::npos;) {
      parts.push_back(text.substr(0, at));
      text.remove_prefix(at + separator->size());
    }
    parts.push_back(text);
    return parts;
  }
  while (!(text = strip_left(text)).empty()) {
    size_t size = std::ssize(parts) == limit ? text.size() : 0;
    while (size < text.size() && !is_white_space(first_character(text.substr(size))))
      size += first_character(text.substr(size)).size();
    parts.push_back(text.substr(0, size));
    text.remove_prefix(size);
  }
  return parts;
}

std::string in_case(std::string_view text, LetterCase wanted) {
  std::string result;
  bool starts_word = true;
  for (const std::string_view character : characters_of(text)) {
    const int32_t code = code_of(character);
    const bool upper =
        wanted == LetterCase::kUpper || (wanted != LetterCase::kLower && starts_word);
    result += code < 0 ? std::string(character)
                       : character_for(upper ? utf8proc_toupper(code) : utf8proc_tolower(code));
    starts_word = wanted == LetterCase::kTitle &&
                  (code < 0 || utf8proc_toupper(code) == utf8proc_tolower(code));
  }
  return result;
}

}  // namespace zerotrain::jinja
