#include "data/tokenizer.h"

#include <charconv>

#include "data/unicode.h"

namespace zerotrain {
namespace {

constexpr std::string_view kSpaceMark = "\u2581";  // SentencePiece's

std::optional<std::string> eos_token_in(const Path& folder) {
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (!exists(folder / name)) continue;
    const Json token = read_json_object(folder / name).value("eos_token", Json());
    if (token.is_string()) return token;
    if (token.contains("content") && token["content"].is_string()) return token["content"];
  }
  return std::nullopt;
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
    added_texts_[token_id(token.at("id"))] =
        pre_tokenizer_.byte_level() ? content : replace_all(content, kSpaceMark, " ");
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

Tokenizer Tokenizer::from_folder(const Path& folder) {
  const Path file = folder / "tokenizer.json";
  if (!exists(file)) {
    throw InputError(
        "text needs a tokenizer, and {} has no tokenizer.json. Add one (transformers' "
        "save_pretrained writes it), or give records with \"input_ids\"",
        folder.string());
  }
  Tokenizer tokenizer = from_json(read_json_object(file), file);
  if (const std::optional<std::string> eos = eos_token_in(folder)) {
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
  } else if (type != "ByteLevel") {  // which only adjusts offsets
    throw InputError("zerotrain does not implement the post_processor {}", excerpt(type));
  }
}

void Tokenizer::append(std::string_view text, TextPlace place, TokenIds& ids) const {
  const PreTokenizer::WordSink encode_word = [&](std::string_view word) {
    bpe_->encode(word, ids);
  };
  raw_tokens_.split(text, place, ids, [&](std::string_view raw, TextPlace raw_place) {
    normalized_tokens_.split(normalizer_(raw, raw_place), raw_place, ids,
                             [&](std::string_view plain, TextPlace plain_place) {
                               pre_tokenizer_.split(plain, plain_place, encode_word);
                             });
  });
}

TokenIds Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (add_special_tokens) return encode_part(text, /*first=*/true, /*last=*/true);
  TokenIds ids;
  append(text, TextPlace::kStart, ids);
  return ids;
}

TokenIds Tokenizer::encode_part(std::string_view text, bool first, bool last) const {
  TokenIds ids = first ? prefix_ : TokenIds();
  append(text, first ? TextPlace::kStart : TextPlace::kContinued, ids);
  if (last) ids.insert(ids.end(), suffix_.begin(), suffix_.end());
  return ids;
}

bool Tokenizer::is_added(int32_t id) const {
  const auto added = added_texts_.find(id);
  return added != added_texts_.end() &&
         added->second.find_first_not_of(" \t\r\n") != std::string::npos;
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string text;
  for (const int32_t id : ids) {
    if (const auto added = added_texts_.find(id); added != added_texts_.end()) {
      text += added->second;
    } else {
      text += pre_tokenizer_.byte_level() ? std::string(bpe_->bytes_of(id))
                                          : text_of_piece(bpe_->bytes_of(id));
    }
  }
  return text;
}

}  // namespace zerotrain
