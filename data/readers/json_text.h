// JSON as text, where parsing it would lose the order of keys and the digits of long integers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace zerotrain {

// Where the bytes of a JSON value stand, as they go by.
struct Nesting {
  int64_t depth = 0;
  bool in_string = false;
  bool escaped = false;

  void pass(char letter) {
    if (std::exchange(escaped, false)) return;
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      escaped = letter == '\\';
    } else if (letter == '{' || letter == '[') {
      ++depth;
    } else if (letter == '}' || letter == ']') {
      --depth;
    }
  }
};

// The keys of a valid object, each with the text of its value.
std::vector<std::pair<std::string, std::string_view>> members_of(std::string_view object);

// Python writes NaN and Infinity, which JSON lacks, and pandas has NaN for what is missing.
std::string with_null_for_nan(std::string text);

}  // namespace zerotrain
