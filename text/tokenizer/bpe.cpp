#include "text/tokenizer/bpe.h"

#include <queue>

#include "text/unicode.h"

namespace zerotrain {
namespace {

uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

// A merge is written as "a b" or as ["a", "b"].
std::pair<std::string, std::string> parts_of(const Json& merge) {
  if (!merge.is_string()) return {merge.at(0), merge.at(1)};
  const std::string text = merge;
  const size_t space = std::min(text.find(' '), text.size());
  return {text.substr(0, space), text.substr(std::min(space + 1, text.size()))};
}

}  // namespace

int32_t token_id(const Json& value) {
  if (!value.is_number_integer() || value < 0 || value > INT32_MAX)
    throw InputError("it has the impossible token id {}", excerpt(value));
  return value;
}

Bpe::Bpe(const Json& model, bool byte_level)
    : fuses_unknown_(model.value("fuse_unk", false)),
      byte_level_(byte_level),
      whole_words_first_(model.value("ignore_merges", false)) {
  if (model.value("type", "BPE") != "BPE") {
    throw InputError("its model is {}, and zerotrain implements BPE", excerpt(model.at("type")));
  }
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json value = model.value(key, Json());
    if (!value.is_null() && value != Json("") && value != 0) {
      throw InputError("model.{} is {}, which zerotrain does not implement", key, excerpt(value));
    }
  }

  const Json& vocabulary = model.at("vocab");
  for (const auto& [token, id] : vocabulary.items()) {
    if (std::optional<std::string> bytes = byte_level ? bytes_from_printable(token) : token) {
      const auto entry = id_of_bytes_.emplace(std::move(*bytes), token_id(id)).first;
      bytes_of_id_[entry->second] = entry->first;
    }
  }
  if (const Json unknown = model.value("unk_token", Json());
      unknown.is_string() && vocabulary.contains(unknown))
    unknown_id_ = token_id(vocabulary.at(unknown.get<std::string>()));
  const bool falls_back = model.value("byte_fallback", false);
  for (int byte = 0; byte < 256; ++byte) {
    id_of_byte_[byte] = byte_level   ? id_of(std::string(1, static_cast<char>(byte)))
                        : falls_back ? id_of(formatted("<0x{:02X}>", byte))
                                     : -1;
  }
  int32_t rank = 0;
  for (const Json& merge : model.at("merges")) {
    const auto [left, right] = parts_of(merge);
    merges_[pair_key(token_id(vocabulary.at(left)), token_id(vocabulary.at(right)))] = {
        rank++, token_id(vocabulary.at(left + right))};
  }
}

int32_t Bpe::id_of(std::string_view bytes) const {
  const auto found = id_of_bytes_.find(bytes);
  return found == id_of_bytes_.end() ? -1 : found->second;
}

// As in `tokenizers`, a symbol with no token at all is left out, and the unknown token is emitted
// only at the next known symbol or at the word's end.
TokenIds Bpe::first_symbols(std::string_view word) const {
  const auto of_byte = [&](char byte) { return id_of_byte_[static_cast<unsigned char>(byte)]; };
  TokenIds ids;
  ids.reserve(word.size());
  bool unknown_waits = false;
  while (!word.empty()) {
    const std::string_view symbol = word.substr(0, byte_level_ ? 1 : character_size(word[0]));
    word.remove_prefix(symbol.size());
    if (const int32_t id = byte_level_ ? of_byte(symbol[0]) : id_of(symbol); id >= 0) {
      if (std::exchange(unknown_waits, false)) ids.push_back(unknown_id_);
      ids.push_back(id);
    } else if (std::ranges::all_of(symbol, [&](char byte) { return of_byte(byte) >= 0; })) {
      std::ranges::transform(symbol, std::back_inserter(ids), of_byte);
    } else if (unknown_id_ >= 0 && std::exchange(unknown_waits, true) && !fuses_unknown_) {
      ids.push_back(unknown_id_);
    }
  }
  if (unknown_waits) ids.push_back(unknown_id_);
  return ids;
}

const Bpe::Merge* Bpe::find_merge(int32_t left, int32_t right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

// A linked list of symbols and a heap of possible merges keep a very long word from being
// quadratic.
void Bpe::encode(std::string_view word, TokenIds& ids) const {
  if (const int32_t whole = whole_words_first_ ? id_of(word) : -1; whole >= 0)
    return ids.push_back(whole);

  struct Symbol {
    int32_t id;  // -1 once merged into the one before
    int32_t previous;
    int32_t next;
  };
  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  for (const int32_t id : first_symbols(word)) {
    const auto at = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, at - 1, at + 1});
  }

  using Candidate = std::pair<int32_t, int32_t>;  // rank, and the place of its left symbol
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto merge_at = [&](int32_t at) -> const Merge* {
    if (at < 0 || symbols[at].id < 0 || symbols[at].next >= std::ssize(symbols)) return nullptr;
    return find_merge(symbols[at].id, symbols[symbols[at].next].id);
  };
  const auto propose = [&](int32_t at) {
    if (const Merge* merge = merge_at(at)) candidates.emplace(merge->rank, at);
  };
  for (int32_t at = 0; at < std::ssize(symbols); ++at) propose(at);

  while (!candidates.empty()) {
    const auto [rank, at] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(at);
    if (merge == nullptr || merge->rank != rank) continue;  // a neighbour has changed since
    Symbol& left = symbols[at];
    symbols[left.next].id = -1;
    left = {merge->id, left.previous, symbols[left.next].next};
    if (left.next < std::ssize(symbols)) symbols[left.next].previous = at;
    propose(left.previous);
    propose(at);
  }
  for (const Symbol& symbol : symbols) {
    if (symbol.id >= 0) ids.push_back(symbol.id);
  }
}

std::string_view Bpe::bytes_of(int32_t id) const {
  const auto found = bytes_of_id_.find(id);
  return found == bytes_of_id_.end() ? std::string_view() : found->second;
}

}  // namespace zerotrain
