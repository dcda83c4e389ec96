#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer/bpe.h"

namespace zerotrain {

struct LabelledTokens {
  TokenIds tokens;
  TokenIds labels;
};

// A record's tokens, before they are fitted to the length of a sample.
struct EncodedRecord {
  enum class Shape : uint8_t {
    kText,     // one sequence that is all trained, and may be split anywhere
    kSamples,  // each sequence is a sample
    kPack,     // the sequences are one sample together
    kPair,     // the chosen answer's sequences, and then the rejected one's
    kPrompt,   // one sequence that is to be answered
    kNone,     // the record is blank or not selected
  };

  Shape shape = Shape::kSamples;
  std::vector<LabelledTokens> sequences;
  size_t start_tokens = 0;      // for kText: the tokens that the tokenizer puts before every text
  size_t chosen_sequences = 1;  // for kPair: how many sequences the chosen answer has
  // For kPrompt: the rest of the record, as the dataset keeps it, and the names of its columns.
  std::string attachment;
  std::vector<std::string> columns;

  // The remaining fields are set only for chats.
  bool is_chat = false;
  std::optional<int32_t> end_of_turn;
  std::optional<int32_t> end_of_tool_call;
  bool eos_appended = false;       // the end-of-text token was added to an answer
  bool dated = false;              // the template may print the date
  bool has_null_argument = false;  // a tool call has a null argument
};

}  // namespace zerotrain
