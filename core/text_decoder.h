#pragma once

#include <memory>
#include <string>

#include "core/file.h"

namespace zerotrain {

// Turns a file's bytes into UTF-8 without a byte-order mark. They are UTF-16 if their mark says so.
class TextDecoder {
 public:
  // `start` holds the first bytes, and loses a UTF-8 mark. Throws InputError for UTF-32.
  TextDecoder(std::string& start, const Path& file);

  // Moves all of `bytes` to the end of `text`, but for part of a character if there are `more`.
  // What is not UTF-16 comes out as invalid UTF-8, which readers report with its line.
  void decode(std::string& bytes, std::string& text, bool more) const;

 private:
  std::shared_ptr<void> from_utf16_;
};

}  // namespace zerotrain
