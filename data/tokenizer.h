#pragma once

#include <map>
#include <set>
#include <span>

#include "data/bpe.h"
#include "data/pre_tokenizer.h"

namespace zerotrain {

// A tokenizer.json, giving the ids that Hugging Face's `tokenizers` gives. Safe to share between
// threads.
class Tokenizer {
 public:
  // From a model folder. A part that we do not implement is an InputError that names it.
  static Tokenizer from_folder(const Path& folder);

  // `text` must be valid UTF-8. With `add_special_tokens`, the post-processor's tokens surround it.
  TokenIds encode(std::string_view text, bool add_special_tokens = true) const;
  // May end in the middle of a character.
  std::string decode(std::span<const int32_t> ids) const;

  // Whether it is matched whole, as special tokens are, and is not white space.
  bool is_added(int32_t id) const { return added_ids_.contains(id); }

  // The token that tokenizer_config.json names as the end of a text.
  std::optional<int32_t> eos_id() const { return eos_id_; }

 private:
  // Tokens that are matched whole, before the text around them is cut into words.
  class AddedTokens {
   public:
    AddedTokens(const Json& descriptions, bool normalized);
    // Appends the tokens' ids, and calls `encode_between` for the text around them.
    void split(std::string_view text, TokenIds& ids,
               const PreTokenizer::WordSink& encode_between) const;

    const std::map<std::string, int32_t, std::less<>>& ids() const { return ids_; }

   private:
    std::map<std::string, int32_t, std::less<>> ids_;
    std::optional<Regex> pattern_;
  };

  explicit Tokenizer(const Json& description);
  void read_normalizer(const Json& description);
  void read_post_processor(const Json& description);

  AddedTokens raw_tokens_;
  AddedTokens normalized_tokens_;
  std::vector<std::string> normal_forms_;
  PreTokenizer pre_tokenizer_;
  std::shared_ptr<const Bpe> bpe_;
  std::set<int32_t> added_ids_;
  TokenIds prefix_;
  TokenIds suffix_;
  std::optional<int32_t> eos_id_;
};

}  // namespace zerotrain
