// JSON from users' files, with errors that say where.
#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

#include "core/error.h"
#include "core/file.h"

namespace zerotrain {

using Json = nlohmann::json;

struct JsonSource {
  std::string name;
  int64_t first_line = 1;
  // A file that people edit: comments and trailing commas pass, and a repeated key is an error.
  bool hand_written = false;
};

// Throws InputError with the line and column.
Json parse_json(std::string_view text, const JsonSource& source);

// A file whose top level must be an object.
Json read_json_object(const Path& path, bool hand_written = false);

// A value as JSON text, cut short to fit in a message.
std::string excerpt(const Json& value);

// The same, but a string is itself.
std::string as_typed(const Json& value);

// All of it, with U+FFFD for what is not UTF-8.
std::string indented(const Json& value);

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

// What is no object in it, by dotted path.
Json leaves_of(const Json& object);

}  // namespace zerotrain
