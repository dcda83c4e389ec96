#include "data/readers/json_text.h"

#include <algorithm>
#include <array>

#include "core/json.h"

namespace zerotrain {

std::vector<std::pair<std::string, std::string_view>> members_of(std::string_view object) {
  std::vector<std::pair<std::string, std::string_view>> members;
  Nesting nesting;
  size_t start = object.find('{') + 1;
  for (size_t at = 0; at < object.size(); ++at) {
    const char letter = object[at];
    if (nesting.depth == 1 && !nesting.in_string &&
        (letter == ':' || letter == ',' || letter == '}')) {
      const std::string_view part = object.substr(start, at - start);
      if (letter == ':') {
        members.emplace_back(Json::parse(part).get<std::string>(), "");
      } else if (!members.empty()) {
        members.back().second = part;
      }
      start = at + 1;
    }
    nesting.pass(letter);
  }
  return members;
}

std::string with_null_for_nan(std::string text) {
  constexpr std::array<std::string_view, 3> kWords = {"NaN", "Infinity", "-Infinity"};
  if (text.find(kWords[0]) == std::string::npos && text.find(kWords[1]) == std::string::npos)
    return text;
  std::string strict;
  Nesting nesting;
  for (std::string_view rest = text; !rest.empty();) {
    const auto* word =
        std::ranges::find_if(kWords, [&](std::string_view one) { return rest.starts_with(one); });
    const bool is_word = !nesting.in_string && word != kWords.end();
    nesting.pass(rest[0]);
    strict += is_word ? "null" : rest.substr(0, 1);
    rest.remove_prefix(is_word ? word->size() : 1);
  }
  return strict;
}

}  // namespace zerotrain
