// Turns a record's columns into its fields, which are the same for every file format.
#pragma once

#include <set>

#include "core/json.h"
#include "data/readers/records.h"

namespace zerotrain {

struct RecordFields {
  Json values;       // under their standard names, without those that are blank or not read
  std::string text;  // `values` as JSON text, which keeps the order of keys and long integers
  bool has_null_argument = false;  // in a tool call; it may be intended, or a table's padding
};

// `parsed` is the record's JSON. Adds to `found` the fields of `options.columns` that the record
// has. Throws InputError, for example for a blank prompt or answer.
RecordFields fields_of(const Record& record, const Json& parsed, const DataOptions& options,
                       std::set<std::string>& found);

// Lists the names of the record's columns, for an error message.
std::string describe_columns(const Record& record, const Json& parsed);

}  // namespace zerotrain
