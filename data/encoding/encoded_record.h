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
    kNone,     // it is not selected
  };

  Shape shape = Shape::kSamples;
  std::vector<LabelledTokens> sequences;
  size_t start_tokens = 0;      // of a text: how many the tokenizer puts before any
  size_t chosen_sequences = 1;  // of a pair

  // The rest is about chats.
  std::optional<int32_t> end_of_turn;
  std::optional<int32_t> end_of_call;
  bool closed_by_us = false;       // the end-of-text token was added
  bool dated = false;              // the template may print the date
  bool has_null_argument = false;  // in a tool call
};

}  // namespace zerotrain
