// Records that are tokenised already: "input_ids", and the lists beside it.
#pragma once

#include <cstdint>
#include <string_view>

#include "data/encoding/encoded_record.h"

namespace zerotrain {

// Looks up a field in any letter case. Returns nullptr if the field is missing or null.
const Json* field(const Json& record, std::string_view name);

// The functions below throw InputError.

EncodedRecord encode_token_lists(const Json& record, int64_t vocabulary);

void check_token_id(double id, std::string_view source, int64_t vocabulary);

}  // namespace zerotrain
