// From a record's columns to its fields, which are the same whatever format the table was saved in.
#pragma once

#include <set>

#include "core/json.h"
#include "data/readers/records.h"

namespace zerotrain {

struct RecordFields {
  Json values;       // by their standard names, without those that are blank or not read
  std::string text;  // the same as JSON text, which keeps the order of keys and long integers
  bool has_null_argument = false;  // in a tool call, where it may be meant or be a table's padding
};

// `parsed` is the record's JSON. Adds the fields that it has of the options' `columns` to `found`.
// Throws InputError, as for a blank prompt or answer.
RecordFields fields_of(const Record& record, const Json& parsed, const DataOptions& options,
                       std::set<std::string>& found);

// The names of all its columns, for a message.
std::string describe_columns(const Record& record, const Json& parsed);

}  // namespace zerotrain
