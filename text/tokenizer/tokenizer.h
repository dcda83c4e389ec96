#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "text/companion_files.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace zerotrain {

// Implements a tokenizer.json, and gives the same ids as Hugging Face's `tokenizers`. Safe to share
// between threads.
class Tokenizer {
 public:
  // Both functions throw an InputError that names any part which zerotrain does not implement.
  static Tokenizer from_files(const CompanionFiles& files);
  static Tokenizer from_json(const Json& description, const Path& origin);

  // `text` must be valid UTF-8. With `add_special_tokens`, the post-processor's tokens surround it.
  TokenIds encode(std::string_view text, bool add_special_tokens = true) const;
  // Encodes one chunk of a long text, which must be split where no token would cross. Where the
  // text has the post-processor's tokens already, they are not added again.
  TokenIds encode_part(std::string_view text, bool first, bool last) const;
  // Encodes a text that continues `before`, without the post-processor's tokens.
  TokenIds encode_after(const TokenIds& before, std::string_view text) const;
  // A leading space is kept. The result may end in the middle of a UTF-8 character.
  std::string decode(std::span<const int32_t> ids) const;

  struct Added {
    int32_t id;
    bool special;
    Range bytes;
  };
  // Finds the added tokens in `text`, special or not, except those that are only white space.
  std::vector<Added> added_in(std::string_view text) const;
  const std::map<int32_t, std::string>& added_tokens() const { return added_texts_; }

  bool is_special(int32_t id) const { return special_ids_.contains(id); }

  // How many tokens the post-processor puts before a text.
  size_t start_size() const { return prefix_.size(); }
  // The token that tokenizer_config.json names as the end of a text.
  std::optional<int32_t> eos_id() const { return eos_id_; }

 private:
  explicit Tokenizer(const Json& description);
  void read_post_processor(const Json& step);
  void append(std::string_view text, TextPlace place, TokenIds& ids) const;
  void split_at_added(std::string_view text, TextPlace place, TokenIds& ids,
                      const AddedTokens::Between& between) const;

  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  std::shared_ptr<const Bpe> bpe_;
  AddedTokens raw_tokens_;
  AddedTokens normalized_tokens_;
  std::map<int32_t, std::string> added_texts_;
  std::set<int32_t> special_ids_;
  TokenIds prefix_;
  TokenIds suffix_;
  std::optional<int32_t> eos_id_;
};

}  // namespace zerotrain
