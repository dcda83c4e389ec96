#include "generation/scorers.h"

#include <charconv>
#include <cmath>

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

double value_of(std::string_view digits) {
  const std::string plain = replace_all(replace_all(digits, ",", ""), "−", "-");
  double value = NAN;
  std::from_chars(plain.data(), plain.data() + plain.size(), value);
  return value;
}

// The first number after the last "####" or "\boxed{", and without either the last number. It may
// have commas between its thousands, or be a fraction such as 3/4 or \frac{3}{4}.
std::optional<double> final_number(std::string_view text) {
  static const Regex kNumber(
      R"((?:(?<![\w)])[-−])?(?:\\d?frac\{[0-9]+\}\{[0-9]+\}|(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+|/[0-9]+)?|\.[0-9]+))",
      "");
  std::optional<Range> found;
  for (const std::string_view mark : {"####", "\\boxed{"}) {
    if (const size_t at = text.rfind(mark); at != std::string_view::npos && !found)
      found = kNumber.find_nonempty(text, static_cast<int64_t>(at));
  }
  for (auto next = found ? std::nullopt : kNumber.find_nonempty(text); next;
       next = kNumber.find_nonempty(text, next->end))
    found = next;
  if (!found) return std::nullopt;
  std::string number = replace_all(bytes_in(text, *found), "}{", "/");
  for (const char* opening : {"\\frac{", "\\dfrac{"}) number = replace_all(number, opening, "");
  const size_t slash = number.find('/');
  return value_of(number) / (slash == std::string::npos ? 1 : value_of(number.substr(slash + 1)));
}

}  // namespace

bool is_right(Scorer scorer, std::string_view answer, std::string_view reference) {
  answer = without_reasoning(answer);
  reference = without_reasoning(reference);
  if (scorer == Scorer::kExact) return answer == reference;
  const std::optional<double> number = final_number(answer);
  return number && number == final_number(reference);
}

void check_can_score_by(Scorer scorer, const std::optional<std::string>& reference) {
  if (!reference) {
    throw InputError(
        "it has no answer to score against. Give it an \"answer\", or name that column, as in "
        "--columns completion=target");
  }
  if (!without_reasoning(*reference).empty() && is_right(scorer, *reference, *reference)) return;
  throw InputError("its answer {}. Correct it, or remove the record",
                   scorer == Scorer::kNumber ? "has no number" : "is blank");
}

}  // namespace zerotrain
