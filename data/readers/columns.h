// The names of a record's fields: the standard ones, and a user's own for them.
#pragma once

#include <string>
#include <vector>

#include "data/data_options.h"

namespace zerotrain {

// From "prompt=question,completion=answer". Throws InputError.
Columns parse_columns(const std::vector<std::string>& lists);

// The fields that a column gives, in lower case. None if it is not read, and need not be decoded.
std::vector<std::string> fields_from(const std::string& column, const Columns& columns);
// Whether a field comes from it, with `columns` or without.
bool may_be_read(const std::string& column, const Columns& columns);

// These take a field in lower case.
bool holds_a_list(const std::string& field);
bool holds_content(const std::string& field);  // from which a sample's tokens are made

// The columns that a Hive-partitioned table keeps in the names of a file's folders, as in
// label=False/part-0.parquet. Each has its text, which is empty for null.
std::vector<std::pair<std::string, std::string>> partition_of(const Path& file);

}  // namespace zerotrain
