// The functions, methods, filters and tests that chat templates use. Calling any other throws an
// InputError that names it.
#pragma once

#include <ctime>

#include "text/jinja/value.h"

namespace zerotrain::jinja {

struct Arguments {
  List positional;
  Entries named;

  // Returns the argument at position `place`, or else the one called `name`, or else `fallback`.
  Value get(size_t place, std::string_view name = "", const Value& fallback = {}) const;
};

bool is_function(std::string_view name);
Value call_function(const std::string& name, const Arguments& arguments, std::time_t now);
Value call_method(const std::string& name, const Value& subject, const Arguments& arguments);
Value apply_filter(const std::string& name, const Value& subject, const Arguments& arguments);
bool apply_test(const std::string& name, const Value& subject, const Arguments& arguments);

}  // namespace zerotrain::jinja
