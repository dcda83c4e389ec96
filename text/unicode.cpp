#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>

#include "core/error.h"

namespace zerotrain {
namespace {

const utf8proc_uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

// The size of the first character, or a negative number if it is invalid.
utf8proc_ssize_t decode(std::string_view text, utf8proc_int32_t& code) {
  return utf8proc_iterate(bytes_of(text), std::ssize(text), &code);
}

// Printable Latin-1 bytes stand for themselves, and the 68 others for U+0100 onwards, in order.
constexpr std::array<int16_t, 256 + 68> kByteOfCharacter = [] {
  std::array<int16_t, 256 + 68> table{};
  table.fill(-1);
  size_t next = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    table[printable ? byte : next++] = byte;
  }
  return table;
}();

}  // namespace

std::optional<size_t> first_invalid_utf8(std::string_view text) {
  utf8proc_int32_t code = 0;
  for (size_t at = 0; at < text.size();) {
    const utf8proc_ssize_t size = (text[at] & 0x80) == 0 ? 1 : decode(text.substr(at), code);
    if (size < 0) return at;
    at += size;
  }
  return std::nullopt;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string replaced;
  for (size_t at = text.find(from); !from.empty() && at != std::string_view::npos;
       at = text.find(from)) {
    replaced.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return replaced.append(text);
}

std::string lowercase_unicode(std::string_view text) {
  constexpr utf8proc_int32_t kDottedCapitalI = 0x130;  // its lower case is two code points
  std::string lower;
  std::array<utf8proc_uint8_t, 4> bytes{};
  for (utf8proc_int32_t code = 0; !text.empty();) {
    text.remove_prefix(std::max<utf8proc_ssize_t>(decode(text, code), 1));
    lower.append(bytes.begin(),
                 bytes.begin() + utf8proc_encode_char(utf8proc_tolower(code), bytes.data()));
    if (code == kDottedCapitalI) lower += "\u0307";
  }
  return lower;
}

std::string normalize_unicode(std::string_view text, std::string_view form) {
  if (std::ranges::all_of(text, [](char byte) { return (byte & 0x80) == 0; }))
    return std::string(text);
  const int options = UTF8PROC_STABLE |
                      (form.ends_with('C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (form.starts_with("NFK") ? UTF8PROC_COMPAT : 0);
  utf8proc_uint8_t* mapped = nullptr;
  const utf8proc_ssize_t size = utf8proc_map(bytes_of(text), std::ssize(text), &mapped,
                                             static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> owner(mapped, std::free);
  if (size < 0) throw InputError("cannot normalise text: {}", utf8proc_errmsg(size));
  return {mapped, mapped + size};
}

std::optional<std::string> bytes_from_printable(std::string_view text) {
  std::string bytes;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t size = decode(text, code);
    if (size < 0 || code >= std::ssize(kByteOfCharacter) || kByteOfCharacter[code] < 0)
      return std::nullopt;
    bytes += static_cast<char>(kByteOfCharacter[code]);
    text.remove_prefix(size);
  }
  return bytes;
}

}  // namespace zerotrain
