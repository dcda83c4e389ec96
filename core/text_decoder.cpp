#include "core/text_decoder.h"

#include <iconv.h>

#include <cerrno>

#include "core/error.h"

namespace zerotrain {

TextDecoder::TextDecoder(std::string& start, const Path& file) {
  using namespace std::string_view_literals;
  if (start.starts_with("\xFF\xFE\0\0"sv) || start.starts_with("\0\0\xFE\xFF"sv))
    throw InputError("{} is a UTF-32 file. Save it as UTF-8", file.string());
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (reinterpret_cast<intptr_t>(converter) == -1)
      throw InputError("{} is UTF-16, which this system cannot read. Save it as UTF-8",
                       file.string());
    from_utf16_ = {converter, iconv_close};
  } else if (start.starts_with("\xEF\xBB\xBF")) {
    start.erase(0, 3);
  }
}

void TextDecoder::decode(std::string& bytes, std::string& text, bool more) const {
  if (!from_utf16_) {
    text = text.empty() ? std::move(bytes) : std::move(text) + bytes;
    return bytes.clear();
  }
  size_t unread = bytes.size();
  size_t output_left = 2 * unread;
  text.resize(text.size() + output_left);
  char* from = bytes.data();
  char* to = text.data() + text.size() - output_left;
  iconv(from_utf16_.get(), &from, &unread, &to, &output_left);
  const bool invalid = unread > 0 && (errno != EINVAL || !more);
  text.resize(text.size() - output_left);
  if (invalid) text += '\xFF';
  bytes.erase(0, invalid ? bytes.size() : bytes.size() - unread);
}

}  // namespace zerotrain
