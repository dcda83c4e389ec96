#include "runtime/launch/line_file.h"

#include <algorithm>

#include "core/error.h"

namespace zerotrain {

std::vector<Line> read_lines(const Path& file) {
  std::string text = read_text_file(file, /*limit=*/1 << 20);
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::vector<Line> lines;
  int number = 0;
  for (const std::string& line : split(text, '\n')) {
    constexpr const char* kSpaces = " \t\r";
    const size_t first = line.find_first_not_of(kSpaces);
    ++number;
    if (first == std::string::npos || line[first] == '#') continue;
    lines.push_back({formatted("{}, line {}", file.string(), number),
                     line.substr(first, line.find_last_not_of(kSpaces) + 1 - first)});
  }
  return lines;
}

}  // namespace zerotrain
