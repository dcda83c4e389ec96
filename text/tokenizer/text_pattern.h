// What the parts of a tokenizer.json share.
#pragma once

#include "core/json.h"
#include "core/regex.h"

namespace zerotrain {

// Where a stretch of text stands in its document, which decides whether it gets a leading space.
enum class TextPlace : uint8_t {
  kStart,
  kAfterSplit,
  kContinued,  // the document is tokenised in parts, and this goes on from the last
};

// A "pattern": {"String": ...} or {"Regex": ...}.
class TextPattern {
 public:
  explicit TextPattern(const Json& description);
  static TextPattern regex(std::string_view pattern) {
    return TextPattern(Json{{"Regex", pattern}});
  }
  static TextPattern literal(std::string_view text) { return TextPattern(Json{{"String", text}}); }

  // The first match at or after `from`. None is empty.
  std::optional<Range> find(std::string_view text, int64_t from) const;

 private:
  std::string literal_;
  std::optional<Regex> regex_;
};

// A part's steps in order: itself, or what a "Sequence" lists under `key`. Null has none.
std::vector<Json> steps_of(const Json& part, const char* key);

}  // namespace zerotrain
