// JSON from users' files, with errors that give the file and the position.
#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

#include "core/error.h"
#include "core/file.h"

namespace zerotrain {

using Json = nlohmann::json;

inline constexpr int64_t kLargestHandWrittenFile = int64_t{1} << 20;

struct JsonSource {
  std::string name;
  int64_t first_line = 1;
  // For a file that people edit: comments and trailing commas are accepted, and a repeated key is
  // an error.
  bool hand_written = false;
};

// Throws InputError with the line and column.
Json parse_json(std::string_view text, const JsonSource& source);

// Reads a JSON file whose top level must be an object.
Json read_json_object(const Path& path, bool hand_written = false);

// A value as JSON text, cut short to fit in a message.
std::string excerpt(const Json& value);

// A value for a message: a string as it is, without quotes, and anything else as `excerpt` gives
// it.
std::string as_typed(const Json& value);

// A value as indented JSON text, with U+FFFD in place of invalid UTF-8.
std::string indented(const Json& value);

// The text with U+FFFD in place of invalid UTF-8.
std::string as_valid_utf8(std::string_view text);

// Runs `read`, and turns a missing key or a wrong type inside it into an error that names `file`.
template <class Read>
auto reading_json(const Path& file, const Read& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();
    throw InputError("{} is not in the expected form: {}", file.string(),
                     reason.substr(reason.find("] ") + 2));
  }
}

// Flattens nested objects into one object whose keys are dotted paths.
Json leaves_of(const Json& object);

}  // namespace zerotrain
