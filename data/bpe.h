#pragma once

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/json.h"

namespace zerotrain {

using TokenIds = std::vector<int32_t>;

// The "model" of a tokenizer.json: byte-level byte-pair encoding.
class Bpe {
 public:
  explicit Bpe(const Json& model);

  // Appends the ids of one word.
  void encode(std::string_view word, TokenIds& ids) const;

  // The bytes of a token; empty for an id that is not in the vocabulary.
  std::string_view bytes_of(int32_t id) const;

 private:
  struct Merge {
    int32_t rank;
    int32_t id;
  };

  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  const Merge* find_merge(int32_t left, int32_t right) const;

  std::unordered_map<std::string, int32_t, TextHash, std::equal_to<>> id_of_bytes_;
  std::unordered_map<int32_t, std::string_view> bytes_of_id_;
  std::array<int32_t, 256> id_of_byte_{};  // -1 for a byte that has no token
  std::unordered_map<uint64_t, Merge> merges_;
  bool whole_words_first_;
};

}  // namespace zerotrain
