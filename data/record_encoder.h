#pragma once

#include <mutex>

#include "data/chat_template.h"
#include "data/data_options.h"
#include "data/records.h"

namespace zerotrain {

struct EncodedRecord : EncodedChat {
  bool closed_by_us = false;  // a chat to which the end-of-text token was added
  bool dated = false;         // a chat whose template may print the date
};

// From a record to its tokens and labels. The tokenizer and the chat template are read when the
// first record needs them. Safe to share between threads.
class RecordEncoder {
 public:
  explicit RecordEncoder(const DataOptions& options) : options_(options) {}

  // Throws InputError with the file and line.
  EncodedRecord encode(const Record& record, const std::string& file);

 private:
  EncodedRecord encode_json(const Json& record, std::string_view text);
  EncodedRecord encode_chat(std::string_view text);
  EncodedRecord encode_token_lists(const Json& record, const Json& input_ids) const;
  TokenIds encode_text(std::string_view text, bool first = true, bool last = true);
  TokenIds token_list(const Json& list, std::string_view name) const;
  void check_id(double id, std::string_view source) const;

  const Tokenizer& tokenizer();
  const ChatTemplate& chat_template();
  std::optional<int32_t> eos_id();

  const DataOptions& options_;
  std::mutex mutex_;
  std::optional<Tokenizer> tokenizer_;  // this and the next are set once, under mutex_
  std::optional<ChatTemplate> chat_template_;
};

}  // namespace zerotrain
