// The names of a record's fields: the standard names, and the user's column names for them.
#pragma once

#include <string>
#include <vector>

#include "data/data_options.h"

namespace zerotrain {

// Parses lists such as "prompt=question,completion=answer". Throws InputError.
Columns parse_columns(const std::vector<std::string>& lists);

// Returns the fields that a column gives, in lower case. A column that gives none is not read.
std::vector<std::string> fields_from(const std::string& column, const Columns& columns);
// Whether the column gives a field, either through `columns` or by its standard name.
bool may_be_read(const std::string& column, const Columns& columns);

// Both functions take a field's name in lower case.
bool holds_a_list(const std::string& field);
bool holds_content(const std::string& field);  // the field goes into a sample's tokens

// Returns the columns that a Hive-partitioned table keeps in the names of a file's folders, as in
// label=False/part-0.parquet. Each name comes with its value, which is empty for null.
std::vector<std::pair<std::string, std::string>> partition_of(const Path& file);

}  // namespace zerotrain
