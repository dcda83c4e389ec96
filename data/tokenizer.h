#pragma once

#include <span>

#include "data/added_tokens.h"
#include "data/normalizer.h"
#include "data/pre_tokenizer.h"

namespace zerotrain {

// A tokenizer.json, giving the ids that Hugging Face's `tokenizers` gives. Safe to share between
// threads.
class Tokenizer {
 public:
  // A part that we do not implement is an InputError that names it.
  static Tokenizer from_folder(const Path& folder);
  static Tokenizer from_json(const Json& description, const Path& origin);

  // `text` must be valid UTF-8. With `add_special_tokens`, the post-processor's tokens surround it.
  TokenIds encode(std::string_view text, bool add_special_tokens = true) const;
  // One of the parts of a long text, which is cut where no token would cross.
  TokenIds encode_part(std::string_view text, bool first, bool last) const;
  // A leading space stays. It may end in the middle of a character.
  std::string decode(std::span<const int32_t> ids) const;

  // Whether it is matched whole, as special tokens are, and is not white space.
  bool is_added(int32_t id) const;

  // The token that tokenizer_config.json names as the end of a text.
  std::optional<int32_t> eos_id() const { return eos_id_; }

 private:
  explicit Tokenizer(const Json& description);
  void read_post_processor(const Json& step);
  void append(std::string_view text, TextPlace place, TokenIds& ids) const;

  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  std::shared_ptr<const Bpe> bpe_;
  AddedTokens raw_tokens_;
  AddedTokens normalized_tokens_;
  std::map<int32_t, std::string> added_texts_;
  TokenIds prefix_;
  TokenIds suffix_;
  std::optional<int32_t> eos_id_;
};

}  // namespace zerotrain
