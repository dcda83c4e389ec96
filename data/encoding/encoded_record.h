#pragma once

#include <cstdint>
#include <optional>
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
    kNone,     // the record is blank or not selected
  };

  Shape shape = Shape::kSamples;
  std::vector<LabelledTokens> sequences;
  size_t start_tokens = 0;      // for kText: the tokens that the tokenizer puts before every text
  size_t chosen_sequences = 1;  // for kPair: how many sequences the chosen answer has

  // The remaining fields are set only for chats.
  std::optional<int32_t> end_of_turn;
  std::optional<int32_t> end_of_tool_call;
  bool eos_appended = false;       // the end-of-text token was added to an answer
  bool dated = false;              // the template may print the date
  bool has_null_argument = false;  // a tool call has a null argument
};

}  // namespace zerotrain
