#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace zerotrain {

// The offset of the first byte that is not part of valid UTF-8.
std::optional<size_t> first_invalid_utf8(std::string_view text);

// The size in bytes of the UTF-8 character that starts with the byte `first`.
constexpr size_t character_size(char first) {
  const auto byte = static_cast<unsigned char>(first);
  if (byte < 0xE0) return byte < 0xC0 ? 1 : 2;
  return byte < 0xF0 ? 3 : 4;
}

// Where the character that byte `at` belongs to starts.
constexpr size_t character_start(std::string_view text, size_t at) {
  while (at > 0 && at < text.size() && (text[at] & 0xC0) == 0x80) --at;
  return at;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// Lowers the case character by character, as `tokenizers` does.
std::string lowercase_unicode(std::string_view text);

// `form` is NFC, NFD, NFKC or NFKD.
std::string normalize_unicode(std::string_view text, std::string_view form);

// Byte-level BPE writes each byte as a printable character. This function undoes that, and returns
// nothing for text that is not written so.
std::optional<std::string> bytes_from_printable(std::string_view text);

}  // namespace zerotrain
