// Types that the normalizer, the pre-tokenizer and the other parts of a tokenizer.json share.
#pragma once

#include "core/json.h"
#include "core/regex.h"

namespace zerotrain {

// Where a segment of text stands in its document, which decides whether it gets a leading space.
enum class TextPlace : uint8_t {
  kStart,
  kAfterSplit,
  kContinued,  // the document is tokenised in chunks, and this one continues the last
};

// A "pattern": {"String": ...} or {"Regex": ...}.
class TextPattern {
 public:
  explicit TextPattern(const Json& description);
  static TextPattern regex(std::string_view pattern) {
    return TextPattern(Json{{"Regex", pattern}});
  }
  static TextPattern literal(std::string_view text) { return TextPattern(Json{{"String", text}}); }

  // Returns the first non-empty match at or after `from`.
  std::optional<Range> find(std::string_view text, int64_t from) const;

 private:
  std::string literal_;
  std::optional<Regex> regex_;
};

// Returns a part's steps in order: the part itself, or what a "Sequence" lists under `key`. A null
// part has no steps.
std::vector<Json> steps_of(const Json& part, const char* key);

}  // namespace zerotrain
