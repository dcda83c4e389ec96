// Records that are tokenised already: "input_ids", and the lists beside it.
#pragma once

#include <cstdint>
#include <string_view>

#include "data/encoding/encoded_record.h"

namespace zerotrain {

// A field that is present, in any letter case, and not null.
const Json* field(const Json& record, std::string_view name);

// These throw InputError.

EncodedRecord encode_token_lists(const Json& record, int64_t vocabulary);

void check_token_id(double id, std::string_view source, int64_t vocabulary);

}  // namespace zerotrain
