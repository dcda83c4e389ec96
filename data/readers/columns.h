// The fields of a record, before its form is told: a user's own names for them, and what it is
// known by.
#pragma once

#include <map>
#include <set>

#include "core/json.h"
#include "data/readers/records.h"

namespace zerotrain {

// From "prompt=question,completion=answer". Throws InputError.
Columns parse_columns(const std::vector<std::string>& lists);

// Renames the fields of a JSON record, and gives a spreadsheet's lists their type. Adds the fields
// that it now has of `columns` to `found`. It must be valid JSON.
void apply_columns(Record& record, const Columns& columns, std::set<std::string>& found);

// Equal for records that say the same, whatever their format and their other fields, such as an id.
uint64_t hash_of_content(const Json& record);

}  // namespace zerotrain
