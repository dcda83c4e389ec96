// Finds the prompt, and the answer that it should get, in a record of any form that training reads.
#pragma once

#include "data/dataset.h"
#include "data/encoding/encoded_record.h"
#include "data/readers/fields.h"
#include "text/chat/conversation.h"

namespace zerotrain {

// A record's columns, each with its value as JSON text on one line.
using ColumnTexts = std::vector<std::pair<std::string, std::string>>;

struct EncodedPrompt {
  TokenIds ids;
  bool is_chat = false;
  std::optional<std::string> reference;  // the record's own answer
  Json given;  // the prompt as a text, or as a list of messages; null if the record has only ids
  ColumnTexts columns;
};

// In a dataset of prompts, a sample is the prompt's tokens, and the rest is attached to it.
EncodedRecord as_record(const EncodedPrompt& prompt);
EncodedPrompt prompt_at(const Dataset& prompts, int64_t index);

Json messages_of(const Conversation& chat);

// The functions below throw InputError.

// The record's chat, without the assistant's turns at its end, whose text becomes `reference`.
// Returns nothing for a record that is no chat. `text` is its prompt, if that is text.
std::optional<Conversation> chat_to_answer(const RecordFields& fields,
                                           const std::optional<std::string>& text,
                                           const PromptOptions& how,
                                           std::optional<std::string>& reference);

// The tokens before the first target. If the record masks none, all of its tokens.
TokenIds prompt_of_lists(const EncodedRecord& record);

// The column "answer" or "solution", in which datasets for evaluation keep the right answer.
std::optional<std::string> answer_column(const Json& parsed);

// `record` is valid JSON.
ColumnTexts columns_of(const Record& record);

}  // namespace zerotrain
