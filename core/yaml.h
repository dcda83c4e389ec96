#pragma once

#include "core/json.h"

namespace zerotrain {

// Reads YAML as JSON. A scalar without quotes that spells true, false, null or a number gets that
// type. Throws InputError, which names `origin` and the line.
Json parse_yaml(const std::string& text, const std::string& origin);

// The same for one key of the top-level mapping, or null. Here only true and false get a type,
// since a name such as 2020 must stay as it is written.
Json yaml_section(const std::string& text, const std::string& key, const std::string& origin);

}  // namespace zerotrain
