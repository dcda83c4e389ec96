#include "table.h"

#include "zerotrain/text.h"

namespace zerotrain::cli {

std::string format_table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::vector<std::string> lines;
  for (const auto& row : rows) {
    std::string& line = lines.emplace_back(formatted("{:<{}}", row[0], widths[0]));
    for (size_t i = 1; i < row.size(); ++i) line += formatted("{:>{}}", row[i], widths[i] + 3);
    line.erase(line.find_last_not_of(' ') + 1);
  }
  return join(lines, "\n");
}

}  // namespace zerotrain::cli
