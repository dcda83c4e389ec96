#pragma once

#include <memory>
#include <string>

#include "core/file.h"

namespace zerotrain {

// Turns a file's bytes into UTF-8 without a byte-order mark. The bytes are read as UTF-16 if their
// mark says so.
class TextDecoder {
 public:
  // `start` holds the file's first bytes, and a UTF-8 mark is removed from it. Throws InputError
  // for UTF-32.
  TextDecoder(std::string& start, const Path& file);

  // Decodes `bytes` onto the end of `text`. If `more` bytes will follow, an incomplete last
  // character stays in `bytes`. Invalid UTF-16 comes out as invalid UTF-8, which readers report
  // with its line.
  void decode(std::string& bytes, std::string& text, bool more) const;

 private:
  std::shared_ptr<void> from_utf16_;
};

}  // namespace zerotrain
