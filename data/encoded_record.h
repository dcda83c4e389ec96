#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "data/tokenizer/bpe.h"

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
    kPair,     // the chosen sequence and the rejected one
    kNone,     // it is not selected
  };

  Shape shape = Shape::kSamples;
  std::vector<LabelledTokens> sequences;

  // The rest is about chats.
  std::optional<int32_t> end_of_turn;
  std::optional<int32_t> end_of_call;
  bool closed_by_us = false;       // the end-of-text token was added
  bool tools_unseen = false;       // the template has no place for the list of tools
  bool dated = false;              // the template may print the date
  bool has_null_argument = false;  // in a tool call
};

}  // namespace zerotrain
