#include "data/pre_tokenizer.h"

namespace zerotrain {
namespace {

constexpr const char* kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Tokenizers are written for Oniguruma, whose \s is Unicode's White_Space. PCRE2's also has U+180E.
Regex compile(std::string_view pattern) {
  std::string translated;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view atom = pattern.substr(i, pattern[i] == '\\' ? 2 : 1);
    translated += atom == "\\s" ? "\\p{White_Space}" : atom == "\\S" ? "\\P{White_Space}" : atom;
    i += atom.size() - 1;
  }
  return {translated, "pre_tokenizer"};
}

}  // namespace

PreTokenizer::PreTokenizer(const Json& description) {
  if (!description.is_null()) add(description);
  if (!byte_level_)
    throw InputError("it is not byte-level BPE, the only kind that zerotrain implements");
}

void PreTokenizer::add(const Json& description) {
  const std::string type = description.at("type");
  if (type == "Sequence") {
    for (const Json& step : description.at("pretokenizers")) add(step);
  } else if (byte_level_) {
    throw InputError("zerotrain does not implement a pre_tokenizer after ByteLevel");
  } else if (type == "ByteLevel") {
    byte_level_ = true;
    steps_.push_back(
        {description.value("use_regex", true) ? std::optional(compile(kGpt2Words)) : std::nullopt,
         description.value("add_prefix_space", true)});
  } else if (type == "Digits") {
    steps_.push_back(
        {compile(description.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)")});
  } else if (type == "Split" && description.at("behavior") == "Isolated" &&
             description.at("pattern").contains("Regex")) {
    steps_.push_back({compile(description.at("pattern").at("Regex").get<std::string>())});
  } else {
    throw InputError("zerotrain does not implement the pre_tokenizer {}", excerpt(description));
  }
}

void PreTokenizer::split_from(size_t step, std::string_view text, const WordSink& sink) const {
  if (text.empty()) return;
  if (step == steps_.size()) return sink(text);

  const auto& [pattern, add_prefix_space] = steps_[step];
  std::string prefixed;
  if (add_prefix_space && !text.starts_with(' ')) text = prefixed.append(" ").append(text);
  int64_t done = 0;
  while (const std::optional<Range> match =
             pattern ? pattern->find_nonempty(text, done) : std::nullopt) {
    split_from(step + 1, text.substr(done, match->begin - done), sink);
    split_from(step + 1, text.substr(match->begin, match->size()), sink);
    done = match->end;
  }
  split_from(step + 1, text.substr(done), sink);
}

}  // namespace zerotrain
