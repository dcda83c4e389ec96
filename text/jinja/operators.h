// What Python's operators do to values. They throw InputError where Python would raise.
#pragma once

#include "text/jinja/value.h"

namespace zerotrain::jinja {

// `symbol` is one of + - * / // % ** ~
Value calculate(std::string_view symbol, const Value& left, const Value& right);

// `symbol` is one of == != < <= > >= "in" and "not in".
bool compare(std::string_view symbol, const Value& left, const Value& right);

// Returns an undefined value if the container has no such item.
Value item_of(const Value& container, const Value& key);
Value slice_of(const Value& container, const Value& start, const Value& stop, const Value& step);

// Both functions throw InputError if the value has another type.
int64_t as_integer(const Value& value);
const std::string& as_string(const Value& value);

}  // namespace zerotrain::jinja
