#pragma once

#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "data/encoding/encoded_record.h"
#include "data/encoding/prompts.h"
#include "data/readers/fields.h"
#include "text/chat/chat_template.h"
#include "text/chat/conversation.h"
#include "text/tokenizer/tokenizer.h"

namespace zerotrain {

// The tokenizer or the chat template cannot be read. The record that needed it is not at fault.
class EncoderUnusable : public InputError {
 public:
  using InputError::InputError;
};

// Turns a record into its tokens and labels. The tokenizer and the chat template are read when the
// first record needs them. Safe to share between threads.
class RecordEncoder {
 public:
  explicit RecordEncoder(const DataOptions& options) : options_(options) {}

  // Throws InputError with the file and line.
  EncodedRecord encode(Record record, const std::string& file);

  // Throws InputError if the options name a column that no record so far has had.
  void check_columns_were_found() const;

 private:
  using Encode = std::function<void(const RecordFields& fields)>;

  // Calls `encode` with the record's fields, and adds the likely cause to its errors.
  void with_fields(const Record& record, const Json& parsed, const Encode& encode);
  EncodedRecord encode_fields(const Record& record, const Json& parsed);
  EncodedRecord encode_prompt(const Record& record, const Json& parsed);
  EncodedPrompt prompt_in(const RecordFields& fields, const PromptOptions& how);
  EncodedRecord encode_json(const Json& record, std::string_view text);
  EncodedRecord encode_pair(const Json& record, std::string_view text);
  EncodedRecord encode_messages(const Conversation& chat, bool whole = false);
  EncodedRecord encode_completion(const std::string& prompt, const std::string& completion);
  TokenIds encode_text(std::string_view text, bool first = true, bool last = true);

  const Tokenizer& tokenizer();
  const ChatTemplate& chat_template();
  std::optional<int32_t> eos_id();
  std::optional<int32_t> end_of_turn();

  const DataOptions& options_;
  std::mutex mutex_;
  std::optional<Tokenizer> tokenizer_;                 // set once, under mutex_
  std::optional<ChatTemplate> chat_template_;          // set once, under mutex_
  std::optional<std::optional<int32_t>> end_of_turn_;  // set once, under mutex_
  std::set<std::string> found_columns_;                // guarded by mutex_
};

}  // namespace zerotrain
