#define FMT_HEADER_ONLY
#include "core/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <map>
#include <numeric>
#include <set>
#include <tuple>

#include "core/error.h"

namespace zerotrain {
namespace {

// Parses a number followed by one of `units`. Returns NaN for any other text.
double in_units(std::string_view text, const std::map<std::string, double>& units) {
  double amount = NAN;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), amount).ptr;
  std::string name = lowercase(text.substr(end - text.data()));
  std::erase(name, ' ');
  return units.contains(name) ? amount * units.at(name) : NAN;
}

// Two letters that have changed places count as one edit.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector rows(a.size() + 1, std::vector<size_t>(b.size() + 1));
  std::iota(rows[0].begin(), rows[0].end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    rows[i][0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      rows[i][j] = std::min({rows[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1),
                             rows[i - 1][j] + 1, rows[i][j - 1] + 1});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        rows[i][j] = std::min(rows[i][j], rows[i - 2][j - 2] + 1);
    }
  }
  return rows.back().back();
}

// Normalises a name, so that "--Max-Steps" equals "max_steps".
std::string plain_spelling(std::string_view name) {
  std::string plain = lowercase(name.substr(std::min(name.find_first_not_of('-'), name.size())));
  std::ranges::replace(plain, '-', '_');
  return plain;
}

}  // namespace

std::string vformatted(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string alternatives(std::vector<std::string> items) {
  if (items.size() < 2) return join(items);
  const std::string last = std::move(items.back());
  items.pop_back();
  return formatted("{} or {}", join(items), last);
}

std::string counted(int64_t count, std::string_view noun) {
  return formatted("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string human_bytes(int64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return formatted("{:.{}f} {}", amount, unit == 0 ? 0 : 1, kUnits[unit]);
}

int64_t parse_bytes(std::string_view text, std::string_view origin) {
  const double bytes = in_units(text, {{"", 1},
                                       {"b", 1},
                                       {"k", 0x1p10},
                                       {"m", 0x1p20},
                                       {"g", 0x1p30},
                                       {"t", 0x1p40},
                                       {"kb", 1e3},
                                       {"mb", 1e6},
                                       {"gb", 1e9},
                                       {"tb", 1e12},
                                       {"kib", 0x1p10},
                                       {"mib", 0x1p20},
                                       {"gib", 0x1p30},
                                       {"tib", 0x1p40}});
  if (bytes >= 1 && bytes < 0x1p62) return static_cast<int64_t>(bytes);
  throw InputError("{} is \"{}\"; give a size such as 12GiB or 500MB", origin, text);
}

double parse_seconds(std::string_view text, std::string_view origin) {
  const double seconds =
      in_units(text, {{"", 1}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}, {"d", 86400}});
  if (seconds > 0 && seconds < 1e9) return seconds;
  throw InputError("{} is \"{}\"; give a time such as 45s, 10m or 2h", origin, text);
}

std::string human_seconds(double seconds) {
  return seconds < 120 ? formatted("{:.3g} s", seconds) : formatted("{:.0f} min", seconds / 60);
}

std::string listed_ranges(const std::vector<int>& increasing) {
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < increasing.size(); first = ++last) {
    while (last + 1 < increasing.size() && increasing[last + 1] == increasing[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(increasing[first])
                                   : formatted("{}-{}", increasing[first], increasing[last]));
  }
  return join(ranges);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (size_t begin = 0; begin <= text.size();) {
    const size_t end = std::min(text.find(separator, begin), text.size());
    std::string& part = parts.emplace_back(text.substr(begin, end - begin));
    part.erase(part.find_last_not_of(' ') + 1).erase(0, part.find_first_not_of(' '));
    begin = end + 1;
  }
  return parts;
}

std::optional<int> parse_count(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() && number >= 0 ? std::optional(number)
                                                                  : std::nullopt;
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return lower;
}

// A candidate is near if it differs by one letter, or by two in a long word. Failing that, a word
// is near the only candidate that starts with it.
std::optional<std::string> nearest_word(std::string_view word,
                                        const std::vector<std::string>& candidates) {
  const std::string typed = plain_spelling(word);
  const size_t most_slips = typed.size() < 4 ? 0 : typed.size() < 8 ? 1 : 2;
  size_t fewest = most_slips + 1;
  std::optional<std::string> nearest;
  std::set<std::string> completions;
  for (const std::string& candidate : candidates) {
    const std::string plain = plain_spelling(candidate);
    if (most_slips > 0 && plain.starts_with(typed)) completions.insert(candidate);
    if (typed.size() > plain.size() + most_slips) continue;
    if (const size_t slips = edit_distance(typed, plain); slips < fewest)
      std::tie(fewest, nearest) = std::pair(slips, candidate);
  }
  return !nearest && completions.size() == 1 ? *completions.begin() : nearest;
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace zerotrain
