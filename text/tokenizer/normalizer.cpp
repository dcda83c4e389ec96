#include "text/tokenizer/normalizer.h"

#include "text/unicode.h"

namespace zerotrain {
namespace {

// Replacements that feed each other could grow a text without bound. NFKD's worst is 11 times.
constexpr size_t kMostGrowth = 32;
constexpr size_t kLongestInsertion = 64;

std::string insertion(const Json& step, const char* key) {
  std::string text = step.at(key);
  if (text.size() > kLongestInsertion)
    throw InputError("a normalizer inserts more than {} bytes", kLongestInsertion);
  return text;
}

Normalizer::Step replacing(const TextPattern& pattern, const std::string& content) {
  return [=](std::string_view text, TextPlace /*place*/) {
    std::string replaced;
    int64_t done = 0;
    while (const std::optional<Range> match = pattern.find(text, done)) {
      replaced.append(text.substr(done, match->begin - done)).append(content);
      done = match->end;
    }
    return replaced.append(text.substr(done));
  };
}

Normalizer::Step read_step(const Json& step) {
  const std::string type = step.at("type");
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD")
    return
        [=](std::string_view text, TextPlace /*place*/) { return normalize_unicode(text, type); };
  if (type == "Lowercase")
    return [](std::string_view text, TextPlace /*place*/) { return lowercase_unicode(text); };
  if (type == "Replace")
    return replacing(TextPattern(step.at("pattern")), insertion(step, "content"));
  if (type == "Strip") {
    return replacing(
        TextPattern::regex(formatted("{}|{}", step.at("strip_left") == true ? R"(\A\s+)" : "",
                                     step.at("strip_right") == true ? R"((?<!\s)\s+\z)" : "")),
        "");
  }
  if (type == "Prepend") {
    return [prefix = insertion(step, "prepend")](std::string_view text, TextPlace place) {
      return (text.empty() || place == TextPlace::kContinued ? "" : prefix) + std::string(text);
    };
  }
  throw InputError("zerotrain does not implement the normalizer {}", excerpt(type));
}

}  // namespace

Normalizer::Normalizer(const Json& description) {
  for (const Json& step : steps_of(description, "normalizers")) steps_.push_back(read_step(step));
}

std::string Normalizer::operator()(std::string_view text, TextPlace place) const {
  std::string normalized(text);
  for (const Step& step : steps_) {
    normalized = step(normalized, place);
    if (normalized.size() > kMostGrowth * (text.size() + kLongestInsertion))
      throw InputError("the tokenizer's normalizer makes a text over {} times as long",
                       kMostGrowth);
  }
  return normalized;
}

}  // namespace zerotrain
