// Cutting a data file into pieces that can be tokenised apart, without ever holding all of it.
#pragma once

#include <functional>

#include "data/input_file.h"

namespace zerotrain {

struct Record {
  // All but the first are parts of one document, which is the whole file.
  enum class Kind : uint8_t { kJson, kText, kIds16, kIds32 };

  Kind kind = Kind::kJson;
  std::string bytes;
  int64_t line = 1;  // where it starts; for ids, the number of the first
  bool first = true;
  bool last = true;
};

// JSON Lines, a JSON array, plain text, or the token ids of a .bin file for a model with this
// vocabulary. Throws InputError.
void read_records(InputFile& file, int64_t vocabulary, const std::function<void(Record)>& sink);

}  // namespace zerotrain
