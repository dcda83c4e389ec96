#include "objectives/rewards/reward_spec.h"

#include "core/error.h"
#include "core/file.h"
#include "core/regex.h"

namespace zerotrain {

RewardSpec RewardSpec::parse(const std::string& text) {
  constexpr std::string_view kRegexPrefix = "regex:";
  if (text == "exact") return {.kind = Kind::kScorer, .function = text, .scorer = Scorer::kExact};
  if (text == "number") return {.kind = Kind::kScorer, .function = text, .scorer = Scorer::kNumber};
  if (text.starts_with(kRegexPrefix)) {
    const std::string pattern = text.substr(kRegexPrefix.size());
    const Regex checked(pattern, "--reward " + text);
    return {Kind::kRegex, "regex", pattern};
  }
  const size_t end = text.rfind(".py:");
  if (text.ends_with(".py") || text.ends_with(".py:"))
    throw InputError("--reward {} names no function. Write it as FILE.py:FUNCTION", text);
  if (end == std::string::npos) return {Kind::kOfCaller, text};
  return {Kind::kOfFile, text.substr(end + 4),
          absolute(Path(text.substr(0, end + 3))).lexically_normal()};
}

std::string RewardSpec::text() const {
  if (kind == Kind::kOfFile) return formatted("{}:{}", argument, function);
  return kind == Kind::kRegex ? formatted("{}:{}", function, argument) : function;
}

}  // namespace zerotrain
