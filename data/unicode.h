#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace zerotrain {

// The offset of the first byte that is not part of valid UTF-8.
std::optional<size_t> first_invalid_utf8(std::string_view text);

// `form` is NFC, NFD, NFKC or NFKD.
std::string normalize_unicode(std::string_view text, std::string_view form);

// Byte-level BPE spells each byte as a printable character. This undoes that, and gives nothing for
// text that is not spelled so.
std::optional<std::string> bytes_from_printable(std::string_view text);

}  // namespace zerotrain
