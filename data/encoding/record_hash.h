// The hashes by which --eval-split selects records. `fields` are a record's, under their
// standard names.
#pragma once

#include <span>

#include "core/json.h"

namespace zerotrain {

// The hash is equal for records with the same content, whatever their file format and their other
// fields, such as an id.
uint64_t hash_of_content(const Json& fields);

// The hash is equal for all preference pairs of one prompt, whatever their answers.
uint64_t hash_of_prompt(const Json& fields);

uint64_t hash_of_tokens(std::span<const int32_t> tokens);

}  // namespace zerotrain
