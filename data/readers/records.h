// Cutting a data file into pieces that can be tokenised apart, without ever holding all of it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "data/data_options.h"
#include "data/readers/input_file.h"

namespace zerotrain {

constexpr size_t kLargestRecord = size_t{64} << 20;

struct Record {
  // Text and ids come in parts, from the `first` to the `last` of one document.
  enum class Kind : uint8_t { kJson, kText, kIds };

  Kind kind = Kind::kJson;
  std::string bytes;
  int64_t line = 1;  // where it starts
  bool first = true;
  bool last = true;
  std::vector<int32_t> ids;  // in place of the bytes
  bool all_text = false;     // its file has no other type, so a list is JSON in a string
};

using RecordSink = std::function<void(Record)>;

// JSON Lines, a JSON array, a table, plain text, or token ids. Throws InputError.
void read_records(InputFile& file, const DataOptions& options, const RecordSink& sink);

}  // namespace zerotrain
