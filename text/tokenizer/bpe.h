#pragma once

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/json.h"

namespace zerotrain {

using TokenIds = std::vector<int32_t>;

// Throws InputError for a value that is none.
int32_t token_id(const Json& value);

// The "model" of a tokenizer.json: byte-pair encoding, from bytes or, in SentencePiece's
// style, from characters.
class Bpe {
 public:
  Bpe(const Json& model, bool byte_level);

  // Appends the ids of one word.
  void encode(std::string_view word, TokenIds& ids) const;

  // A token's text as a word has it; empty for an id that is not in the vocabulary.
  std::string_view bytes_of(int32_t id) const;

 private:
  struct Merge {
    int32_t rank;
    int32_t id;
  };

  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  int32_t id_of(std::string_view bytes) const;  // -1 if there is none
  TokenIds first_symbols(std::string_view word) const;
  const Merge* find_merge(int32_t left, int32_t right) const;

  std::unordered_map<std::string, int32_t, TextHash, std::equal_to<>> id_of_bytes_;
  std::unordered_map<int32_t, std::string_view> bytes_of_id_;
  // With bytes, each one's token. With characters, the <0xNN> token that stands in for the bytes of
  // one that has none. -1 where there is none.
  std::array<int32_t, 256> id_of_byte_{};
  int32_t unknown_id_ = -1;
  bool fuses_unknown_;
  bool byte_level_;
  std::unordered_map<uint64_t, Merge> merges_;
  bool whole_words_first_;
};

}  // namespace zerotrain
