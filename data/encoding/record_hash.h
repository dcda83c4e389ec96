// The hashes by which --eval-split selects records. Both take a record's fields under their
// standard names.
#pragma once

#include "core/json.h"

namespace zerotrain {

// The hash is equal for records with the same content, whatever their file format and their other
// fields, such as an id.
uint64_t hash_of_content(const Json& fields);

// The hash is equal for all preference pairs of one prompt, whatever their answers.
uint64_t hash_of_prompt(const Json& fields);

}  // namespace zerotrain
