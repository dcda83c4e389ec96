// Cutting a data file into pieces that can be tokenised apart, without ever holding all of it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/error.h"
#include "data/data_options.h"
#include "data/readers/input_file.h"

namespace zerotrain {

constexpr size_t kLargestRecord = size_t{64} << 20;

// What all records of a file have in common.
struct TableColumns {
  std::vector<std::string> unread;  // which the reader has left out of them
  std::vector<std::pair<std::string, std::string>> partition;
};

struct Record {
  // Text and ids come in parts, from the `first` to the `last` of one document. The bytes of a bad
  // record are the message that says what is wrong with it.
  enum class Kind : uint8_t { kJson, kText, kIds, kBad };

  Kind kind = Kind::kJson;
  std::string bytes;
  int64_t line = 1;  // where it starts
  bool first = true;
  bool last = true;
  std::vector<int32_t> ids;  // in place of the bytes
  std::shared_ptr<const TableColumns> table;
};

// A file that is whole, and has no records.
class EmptyFile : public InputError {
 public:
  using InputError::InputError;
};

using RecordSink = std::function<void(Record)>;

// JSON Lines, a JSON array, a table, plain text, or token ids. Throws InputError.
void read_records(InputFile& file, const DataOptions& options, const RecordSink& sink);

}  // namespace zerotrain
