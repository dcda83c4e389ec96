// What --eval-split knows a record by. Both take its fields, under their standard names.
#pragma once

#include "core/json.h"

namespace zerotrain {

// Equal for records that say the same, whatever their format and their other fields, such as an id.
uint64_t hash_of_content(const Json& fields);

// Equal for the preference pairs of one prompt, whatever their answers.
uint64_t hash_of_prompt(const Json& fields);

}  // namespace zerotrain
