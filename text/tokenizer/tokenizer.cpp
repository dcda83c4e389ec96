#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <charconv>

#include "text/tokenizer/description.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

constexpr std::string_view kSpaceMark = "\u2581";  // SentencePiece's symbol for a space

std::optional<std::string> content_of(const Json& token) {
  const Json& content = token.contains("content") ? token["content"] : token;
  return content.is_string() ? std::optional(content.get<std::string>()) : std::nullopt;
}

std::string text_of_piece(std::string_view piece) {
  unsigned char byte = 0;
  if (piece.size() == 6 && piece.starts_with("<0x") &&
      std::from_chars(&piece[3], &piece[5], byte, 16).ptr == &piece[5])
    return {static_cast<char>(byte)};
  return replace_all(piece, kSpaceMark, " ");
}

}  // namespace

Tokenizer::Tokenizer(const Json& description)
    : normalizer_(description.value("normalizer", Json())),
      pre_tokenizer_(description.value("pre_tokenizer", Json())),
      bpe_(std::make_shared<Bpe>(description.at("model"), pre_tokenizer_.byte_level())) {
  for (const Json& token : description.value("added_tokens", Json())) {
    const std::string content = token.at("content");
    if (token.value("normalized", false)) {
      normalized_tokens_.add(normalizer_(content, TextPlace::kStart), token);
    } else {
      raw_tokens_.add(content, token);
    }
    added_texts_[token_id(token.at("id"))] = content;
    if (token.value("special", false)) special_ids_.insert(token_id(token.at("id")));
  }
  for (const Json& step : steps_of(description.value("post_processor", Json()), "processors"))
    read_post_processor(step);
}

Tokenizer Tokenizer::from_json(const Json& description, const Path& origin) {
  return reading_json(origin, [&] {
    try {
      return Tokenizer(description);
    } catch (const InputError& error) {
      throw InputError("{}: {}. Tokenise the data yourself and give \"input_ids\"", origin.string(),
                       error.what());
    }
  });
}

Tokenizer Tokenizer::from_files(const CompanionFiles& files) {
  const Json description = describe_tokenizer(files);
  const Json settings = files.tokenizer_settings();
  Tokenizer tokenizer = from_json(description, files.find(kTokenizerFile).value());
  if (const std::optional<std::string> eos = content_of(settings.value("eos_token", Json()))) {
    if (const TokenIds ids = tokenizer.encode(*eos, false); ids.size() == 1)
      tokenizer.eos_id_ = ids[0];
  }
  return tokenizer;
}

void Tokenizer::read_post_processor(const Json& step) {
  constexpr size_t kMostTokens = 256;
  const std::string type = step.at("type");
  if (type == "TemplateProcessing") {
    TokenIds before;
    TokenIds* side = &before;
    for (const Json& piece : step.at("single")) {
      if (piece.contains("Sequence")) {
        side = &suffix_;
        continue;
      }
      const std::string name = piece.at("SpecialToken").at("id");
      for (const Json& id : step.at("special_tokens").at(name).at("ids"))
        side->push_back(token_id(id));
      if (side->size() > kMostTokens)
        throw InputError("it adds more than {} tokens to a text", kMostTokens);
    }
    prefix_.insert(prefix_.begin(), before.begin(), before.end());
  } else if (type == "RobertaProcessing" || type == "BertProcessing") {
    prefix_.insert(prefix_.begin(), token_id(step.at("cls").at(1)));
    suffix_.push_back(token_id(step.at("sep").at(1)));
  } else if (type != "ByteLevel") {  // ByteLevel only adjusts offsets
    throw InputError("zerotrain does not implement the post_processor {}", excerpt(type));
  }
}

void Tokenizer::append(std::string_view text, TextPlace place, TokenIds& ids) const {
  const PreTokenizer::WordSink encode_word = [&](std::string_view word) {
    bpe_->encode(word, ids);
  };
  split_at_added(text, place, ids, [&](std::string_view plain, TextPlace plain_place) {
    pre_tokenizer_.split(plain, plain_place, encode_word);
  });
}

void Tokenizer::split_at_added(std::string_view text, TextPlace place, TokenIds& ids,
                               const AddedTokens::Between& between) const {
  raw_tokens_.split(text, place, ids, [&](std::string_view raw, TextPlace raw_place) {
    normalized_tokens_.split(normalizer_(raw, raw_place), raw_place, ids, between);
  });
}

TokenIds Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  TokenIds ids = add_special_tokens ? prefix_ : TokenIds();
  append(text, TextPlace::kStart, ids);
  if (add_special_tokens) ids.insert(ids.end(), suffix_.begin(), suffix_.end());
  return ids;
}

TokenIds Tokenizer::encode_part(std::string_view text, bool first, bool last) const {
  TokenIds ids;
  append(text, first ? TextPlace::kStart : TextPlace::kContinued, ids);
  if (first && std::ranges::mismatch(prefix_, ids).in1 != prefix_.end())
    ids.insert(ids.begin(), prefix_.begin(), prefix_.end());
  if (last &&
      !std::ranges::equal(std::span(ids).last(std::min(ids.size(), suffix_.size())), suffix_))
    ids.insert(ids.end(), suffix_.begin(), suffix_.end());
  return ids;
}

// An added token may take the white space after it, or make the next word start with a space.
TokenIds Tokenizer::encode_after(const TokenIds& before, std::string_view text) const {
  if (before.empty()) return encode(text, /*add_special_tokens=*/false);
  if (const auto added = added_texts_.find(before.back()); added != added_texts_.end()) {
    const TokenIds ids = encode(added->second + std::string(text), /*add_special_tokens=*/false);
    if (!ids.empty() && ids.front() == before.back()) return {ids.begin() + 1, ids.end()};
  }
  return encode_part(text, /*first=*/false, /*last=*/false);
}

std::vector<Tokenizer::Added> Tokenizer::added_in(std::string_view text) const {
  TokenIds ids;
  split_at_added(text, TextPlace::kStart, ids, [](std::string_view, TextPlace) {});
  std::vector<Added> found;
  for (const int32_t id : ids) {
    const std::string& content = added_texts_.at(id);
    const size_t at = text.find(content, found.empty() ? 0 : found.back().bytes.end);
    if (at == std::string_view::npos || content.find_first_not_of(" \t\r\n") == std::string::npos)
      continue;
    found.push_back({id, special_ids_.contains(id),
                     Range{0, std::ssize(content)}.shifted(static_cast<int64_t>(at))});
  }
  return found;
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string text;
  for (const int32_t id : ids) {
    if (const auto added = added_texts_.find(id); added != added_texts_.end()) {
      text +=
          pre_tokenizer_.byte_level() ? added->second : replace_all(added->second, kSpaceMark, " ");
    } else {
      text += pre_tokenizer_.byte_level() ? std::string(bpe_->bytes_of(id))
                                          : text_of_piece(bpe_->bytes_of(id));
    }
  }
  return text;
}

}  // namespace zerotrain
