#pragma once

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/json.h"

namespace zerotrain {

using TokenIds = std::vector<int32_t>;

// Throws InputError for a value that is not a valid token id.
int32_t token_id(const Json& value);

// The "model" of a tokenizer.json: byte-pair encoding, from bytes or, in SentencePiece's
// style, from characters.
class Bpe {
 public:
  Bpe(const Json& model, bool byte_level);

  // Appends the ids of one word.
  void encode(std::string_view word, TokenIds& ids) const;

  // Returns a token's text as it appears in a word; empty for an id that is not in the vocabulary.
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
  // In byte-level BPE, each byte's token. Otherwise the <0xNN> fallback tokens, which encode the
  // bytes of a character that has no token. An entry is -1 where there is no such token.
  std::array<int32_t, 256> id_of_byte_{};
  int32_t unknown_id_ = -1;
  bool fuses_unknown_;
  bool byte_level_;
  std::unordered_map<uint64_t, Merge> merges_;
  bool whole_words_first_;
};

}  // namespace zerotrain
