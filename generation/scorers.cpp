#include "generation/scorers.h"

#include <charconv>
#include <cmath>
#include <utility>
#include <variant>

#include "core/error.h"
#include "core/regex.h"
#include "text/chat/turn_text.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

// Reasoning that was cut off leaves no answer.
std::string_view without_reasoning(std::string_view text) {
  if (const size_t end = text.rfind(kThinkClose); end != std::string_view::npos)
    return trimmed(text.substr(end + kThinkClose.size()));
  return trimmed(text).starts_with(kThinkOpen) ? "" : trimmed(text);
}

std::vector<std::string_view> matches_in(std::string_view text, const Regex& pattern) {
  std::vector<std::string_view> all;
  for (auto next = pattern.find_nonempty(text); next; next = pattern.find_nonempty(text, next->end))
    all.push_back(bytes_in(text, *next));
  return all;
}

std::string without(const Regex& pattern, std::string_view text) {
  std::string rest;
  int64_t from = 0;
  while (const std::optional<Range> match = pattern.find_nonempty(text, from))
    rest += bytes_in(text, {std::exchange(from, match->end), match->begin});
  return rest.append(text.substr(from));
}

// Removes what only dresses a number up: dollar signs, LaTeX's thin spaces, degrees and units.
std::string undecorated(std::string_view text) {
  static const Regex kDecoration(
      R"(\\?\$|\\[!,;()]|\^\{?\\circ\}?|\\text\{[^{}0-9]*\}(?:\^[23])?|(?<=\\)[dt](?=frac))", "");
  return without(kDecoration, replace_all(replace_all(text, "{,}", ","), "−", "-"));
}

// The rest of the last line that has "####" and no words, or else what the last \boxed{} holds.
std::optional<std::string_view> marked_result(std::string_view text) {
  static const Regex kAfterHashes(R"((?m)(?<=####)[^\p{L}\n#0-9]*+[0-9][^\p{L}\n]*+$)", "");
  if (const auto lines = matches_in(text, kAfterHashes); !lines.empty()) return lines.back();
  constexpr std::string_view kBox = "\\boxed{";
  const size_t box = text.rfind(kBox);
  if (box == std::string_view::npos) return std::nullopt;
  text.remove_prefix(box + kBox.size());
  for (size_t end = 0, depth = 1; end < text.size(); ++end) {
    if (text[end] == '{') ++depth;
    if (text[end] == '}' && --depth == 0) return text.substr(0, end);
  }
  return std::nullopt;
}

// A number may have commas between its thousands, or be a fraction such as 3/4 or \frac{3}{4}.
double value_of(std::string_view number) {
  const std::string plain =
      replace_all(replace_all(replace_all(number, ",", ""), "\\frac{", ""), "}{", "/");
  const auto read_from = [&](size_t at) {
    double value = NAN;
    std::from_chars(plain.data() + at, plain.data() + plain.size(), value);
    return value;
  };
  const size_t slash = plain.find('/');
  return read_from(0) / (slash == std::string::npos ? 1 : read_from(slash + 1));
}

// The marked result, or else the last number. An expression such as 2\sqrt{3} or (3, 4) stays text,
// since none of its numbers is its value. A reference without words is its own result.
std::optional<std::variant<double, std::string>> final_result(std::string_view whole,
                                                              bool is_reference) {
  static const Regex kNumber(
      R"((?:(?<![\w)])-)?(?:\\frac\{[0-9]+\}\{[0-9]+\}|(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+))"
      R"((?:/[0-9]+|(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)|\.[0-9]+))",
      "");
  static const Regex kWordWithDigit(R"((?<!\S)[^\s0-9]*+[0-9]\S*)", "");
  static const Regex kOperator(R"(\\sqrt|\\pi|[√π^])", "");
  static const Regex kFiller(R"(\s|\\left|\\right|[.,;:]$)", "");
  static const Regex kWord(R"((?<![\\\p{L}])\p{L}{2})", "");
  const std::string text = undecorated(whole);
  std::optional<std::string_view> part = marked_result(text);
  if (!part && is_reference && !kWord.is_found_in(text)) part = text;
  const bool is_marked = part.has_value();
  if (!is_marked) {
    const std::vector<std::string_view> words = matches_in(text, kWordWithDigit);
    if (words.empty()) return std::nullopt;
    part = words.back();
  }
  if (const size_t sign = part->rfind('='); sign < part->find_last_of("0123456789"))
    part->remove_prefix(sign + 1);
  const std::vector<std::string_view> numbers = matches_in(*part, kNumber);
  if (numbers.empty()) return std::nullopt;
  if (kOperator.is_found_in(*part) || (is_marked && numbers.size() > 1))
    return without(kFiller, *part);
  return value_of(numbers.back());
}

}  // namespace

bool is_right(Scorer scorer, std::string_view answer, std::string_view reference) {
  answer = without_reasoning(answer);
  reference = without_reasoning(reference);
  if (scorer == Scorer::kExact) return answer == reference;
  const auto result = final_result(answer, /*is_reference=*/false);
  return result && result == final_result(reference, /*is_reference=*/true);
}

void check_can_score_by(Scorer scorer, const std::optional<std::string>& reference) {
  if (!reference) {
    throw InputError(
        "it has no answer to score against. Give it an \"answer\" that is one text or number, or "
        "name that column, as in --columns completion=target");
  }
  const std::string_view text = without_reasoning(*reference);
  if (scorer == Scorer::kExact ? !text.empty()
                               : final_result(text, /*is_reference=*/true).has_value())
    return;
  throw InputError("its answer {}. Correct it, or remove the record",
                   scorer == Scorer::kNumber ? "has no number" : "is blank");
}

}  // namespace zerotrain
