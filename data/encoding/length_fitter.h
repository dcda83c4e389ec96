#pragma once

#include <string>

#include "data/data_options.h"
#include "data/encoding/encoded_record.h"
#include "data/encoding/packer.h"
#include "data/readers/records.h"

namespace zerotrain {

// Fits encoded records to the length of a sample. Plain text is split into several samples. Any
// other record that is too long is refused, truncated or dropped, as the options say.
class LengthFitter {
 public:
  LengthFitter(const DataOptions& options, DatasetWriter& writer)
      : options_(options), writer_(writer), packer_(writer, options.seq_len) {}

  void add(const Record& record, const EncodedRecord& encoded, const std::string& file);

  Provenance& provenance() { return provenance_; }

  // Call after each source's last record.
  void end_source();
  // Throws InputError that names the records which are too long, if the options refuse them.
  void finish();

 private:
  void add_text(const Record& record, const TokenIds& tokens, size_t start_tokens);
  void add_whole(Sequence sequence);
  void add_prompt(Sequence prompt, const EncodedRecord& encoded);
  void add_pair(std::span<const Sequence> pair, size_t chosen_sequences);
  void write(std::span<const Sequence> sample);

  const DataOptions& options_;
  DatasetWriter& writer_;
  Packer packer_;
  Provenance provenance_;
  TokenIds text_;  // the unwritten rest of a text that arrives in chunks
};

}  // namespace zerotrain
