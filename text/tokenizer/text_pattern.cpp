#include "text/tokenizer/text_pattern.h"

namespace zerotrain {
namespace {

constexpr size_t kMostSteps = 32;

// Tokenizers are written for Oniguruma, whose classes are Unicode's. PCRE2's \s also has U+180E.
std::string for_pcre2(std::string_view pattern) {
  std::string translated;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view atom = pattern.substr(i, pattern[i] == '\\' ? 2 : 1);
    if (atom == "\\C") throw InputError("a pattern has \\C, which could split a character in two");
    translated += atom == "\\s" ? "\\p{White_Space}" : atom == "\\S" ? "\\P{White_Space}" : atom;
    i += atom.size() - 1;
  }
  return translated;
}

}  // namespace

TextPattern::TextPattern(const Json& description) {
  if (description.contains("String")) {
    literal_ = description.at("String");
  } else {
    regex_.emplace(for_pcre2(description.at("Regex").get<std::string>()), "a pattern");
  }
}

std::optional<Range> TextPattern::find(std::string_view text, int64_t from) const {
  if (regex_) return regex_->find_nonempty(text, from);
  const size_t at = literal_.empty() ? std::string_view::npos : text.find(literal_, from);
  if (at == std::string_view::npos) return std::nullopt;
  return Range{0, std::ssize(literal_)}.shifted(static_cast<int64_t>(at));
}

std::vector<Json> steps_of(const Json& part, const char* key) {
  if (part.is_null()) return {};
  if (part.at("type") != "Sequence") return std::vector<Json>(1, part);
  std::vector<Json> steps;
  for (const Json& inner : part.at(key)) {
    std::ranges::move(steps_of(inner, key), std::back_inserter(steps));
    if (steps.size() > kMostSteps) throw InputError("it has more than {} {}", kMostSteps, key);
  }
  return steps;
}

}  // namespace zerotrain
