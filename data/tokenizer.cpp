#include "data/tokenizer.h"

#include "data/unicode.h"

namespace zerotrain {
namespace {

// Unicode's, which `tokenizers` uses. PCRE2's \w has other numbers, and no marks.
constexpr const char* kWordCharacter = R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])";

std::string literal_pattern(std::string_view text) {
  std::string pattern;
  for (const char letter : text) {
    if (std::ispunct(static_cast<unsigned char>(letter)) != 0) pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

// Its match is the token with any white space that it swallows.
std::string pattern_of(const Json& token) {
  const std::string content = literal_pattern(token.at("content").get<std::string>());
  return formatted("{}{}{}", token.value("lstrip", false) ? R"(\p{White_Space}*)" : "",
                   token.value("single_word", false)
                       ? formatted("(?<!{0}){1}(?!{0})", kWordCharacter, content)
                       : content,
                   token.value("rstrip", false) ? R"(\p{White_Space}*)" : "");
}

std::optional<std::string> eos_token_in(const Path& folder) {
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (!exists(folder / name)) continue;
    const Json token = read_json_object(folder / name).value("eos_token", Json());
    if (token.is_string()) return token;
    if (token.contains("content") && token["content"].is_string()) return token["content"];
  }
  return std::nullopt;
}

}  // namespace

Tokenizer::AddedTokens::AddedTokens(const Json& descriptions, bool normalized) {
  std::multimap<size_t, std::string, std::greater<>> longest_first;
  for (const Json& token : descriptions) {
    const std::string content = token.at("content");
    if (token.value("normalized", false) != normalized || content.empty()) continue;
    ids_[content] = token.at("id");
    longest_first.emplace(content.size(), pattern_of(token));
  }
  std::vector<std::string> patterns;
  for (auto& [size, pattern] : longest_first) patterns.push_back(std::move(pattern));
  if (!patterns.empty()) pattern_.emplace(join(patterns, "|"), "added_tokens");
}

void Tokenizer::AddedTokens::split(std::string_view text, TokenIds& ids,
                                   const PreTokenizer::WordSink& encode_between) const {
  int64_t done = 0;
  while (const std::optional<Range> match =
             pattern_ ? pattern_->find_nonempty(text, done) : std::nullopt) {
    encode_between(text.substr(done, match->begin - done));
    const std::string_view matched = text.substr(match->begin, match->size());
    auto token = ids_.find(matched);
    if (token == ids_.end()) {  // it swallowed white space; the longest token inside is the one
      token = std::ranges::max_element(ids_, {}, [&](const auto& entry) {
        return matched.find(entry.first) == std::string_view::npos ? 0 : entry.first.size();
      });
    }
    ids.push_back(token->second);
    done = match->end;
  }
  encode_between(text.substr(done));
}

Tokenizer::Tokenizer(const Json& description)
    : raw_tokens_(description.value("added_tokens", Json()), false),
      normalized_tokens_(description.value("added_tokens", Json()), true),
      pre_tokenizer_(description.value("pre_tokenizer", Json())),
      bpe_(std::make_shared<Bpe>(description.at("model"))) {
  for (const AddedTokens* added : {&raw_tokens_, &normalized_tokens_}) {
    for (const auto& [content, id] : added->ids()) {
      if (content.find_first_not_of(" \t\r\n") != std::string::npos) added_ids_.insert(id);
    }
  }
  read_normalizer(description.value("normalizer", Json()));
  read_post_processor(description.value("post_processor", Json()));
}

Tokenizer Tokenizer::from_folder(const Path& folder) {
  const Path file = folder / "tokenizer.json";
  if (!exists(file)) {
    throw InputError(
        "text needs a tokenizer, and {} has no tokenizer.json. Add one, or give records "
        "with \"input_ids\"",
        folder.string());
  }
  const Json description = read_json_object(file);
  Tokenizer tokenizer = reading_json(file, [&] {
    try {
      return Tokenizer(description);
    } catch (const InputError& error) {
      throw InputError("{}: {}. Tokenise the data yourself and give \"input_ids\"", file.string(),
                       error.what());
    }
  });
  if (const std::optional<std::string> eos = eos_token_in(folder)) {
    if (const TokenIds ids = tokenizer.encode(*eos, false); ids.size() == 1)
      tokenizer.eos_id_ = ids[0];
  }
  return tokenizer;
}

void Tokenizer::read_normalizer(const Json& description) {
  if (description.is_null()) return;
  const std::string type = description.at("type");
  if (type == "Sequence") {
    for (const Json& step : description.at("normalizers")) read_normalizer(step);
  } else if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    normal_forms_.push_back(type);
  } else {
    throw InputError("zerotrain does not implement the normalizer {}", type);
  }
}

void Tokenizer::read_post_processor(const Json& description) {
  if (description.is_null()) return;
  const std::string type = description.at("type");
  if (type == "Sequence") {
    for (const Json& step : description.at("processors")) read_post_processor(step);
  } else if (type == "TemplateProcessing") {
    TokenIds* side = &prefix_;
    for (const Json& piece : description.at("single")) {
      if (piece.contains("Sequence")) {
        side = &suffix_;
        continue;
      }
      const std::string name = piece.at("SpecialToken").at("id");
      for (const Json& id : description.at("special_tokens").at(name).at("ids"))
        side->push_back(id);
    }
  } else if (type != "ByteLevel") {  // which only adjusts offsets
    throw InputError("zerotrain does not implement the post_processor {}", type);
  }
}

TokenIds Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  TokenIds ids = add_special_tokens ? prefix_ : TokenIds();
  const PreTokenizer::WordSink encode_word = [&](std::string_view word) {
    bpe_->encode(word, ids);
  };
  raw_tokens_.split(text, ids, [&](std::string_view raw) {
    std::string normalized(raw);
    for (const std::string& form : normal_forms_) normalized = normalize_unicode(normalized, form);
    normalized_tokens_.split(
        normalized, ids, [&](std::string_view plain) { pre_tokenizer_.split(plain, encode_word); });
  });
  if (add_special_tokens) ids.insert(ids.end(), suffix_.begin(), suffix_.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  const auto text_of = [&](int32_t id) -> std::string_view {
    for (const AddedTokens* added : {&raw_tokens_, &normalized_tokens_}) {
      for (const auto& [content, added_id] : added->ids()) {
        if (added_id == id) return content;
      }
    }
    return bpe_->bytes_of(id);
  };
  std::string text;
  for (const int32_t id : ids) text += text_of(id);
  return text;
}

}  // namespace zerotrain
