// Prints values exactly as Python does.
#pragma once

#include "text/jinja/value.h"

namespace zerotrain::jinja {

// Python's str. An undefined value is empty.
std::string to_text(const Value& value);

struct JsonStyle {
  std::optional<int64_t> indent;
  bool sort_keys = false;
  bool ensure_ascii = false;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

// Python's json.dumps.
std::string to_json(const Value& value, const JsonStyle& style = {});

}  // namespace zerotrain::jinja
