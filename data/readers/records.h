// Splits a data file into records that can be tokenised separately, without holding the whole file.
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
  std::vector<std::string> unread;  // the columns that the reader left out of the records
  std::vector<std::pair<std::string, std::string>> partition;
};

struct Record {
  // Text and ids come in chunks, from the `first` to the `last` of one document. The `bytes` of a
  // kBad record are the message that says what is wrong with it.
  enum class Kind : uint8_t { kJson, kText, kIds, kBad };

  Kind kind = Kind::kJson;
  std::string bytes;
  int64_t line = 1;  // where the record starts
  bool first = true;
  bool last = true;
  std::vector<int32_t> ids;  // for kIds, instead of `bytes`
  std::shared_ptr<const TableColumns> table;
};

// A file that is undamaged, but has no records.
class EmptyFile : public InputError {
 public:
  using InputError::InputError;
};

using RecordSink = std::function<void(Record)>;

// Reads JSON Lines, a JSON array, a table, plain text or token ids. Throws InputError.
void read_records(InputFile& file, const DataOptions& options, const RecordSink& sink);

}  // namespace zerotrain
