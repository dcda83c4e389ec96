// Works on JSON as text, where parsing would lose the order of keys and the digits of long
// integers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace zerotrain {

// Tracks the depth of brackets, and whether a string is open, as the bytes of a JSON value go by.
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

// Returns the keys of a valid JSON object, each with the text of its value.
std::vector<std::pair<std::string, std::string_view>> members_of(std::string_view object);

// Replaces NaN and Infinity with null. JSON lacks both, but Python writes them, and pandas writes
// NaN for a missing value.
std::string with_null_for_nan(std::string text);

}  // namespace zerotrain
