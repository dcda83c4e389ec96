#include "data/encoding/bad_records.h"

#include <algorithm>

#include "core/text.h"

namespace zerotrain {

void BadRecords::add(const std::string& file, int64_t line, const std::string& message) {
  constexpr size_t kMostCauses = 20;
  if (++count_ > kMostListed) return;
  const auto group_of = [&](const std::string& cause) {
    return std::ranges::find_if(
        groups_, [&](const Group& group) { return group.file == file && group.cause == cause; });
  };
  std::string cause = message.substr(std::min(message.find(": ", file.size()), message.size()));
  if (group_of(cause) == groups_.end() && groups_.size() >= kMostCauses) cause.clear();
  const auto group = group_of(cause);
  if (group == groups_.end()) {
    groups_.push_back(
        {file, cause, cause.empty() ? formatted("{}, line {}", file, line) : message});
  } else if (group->other_lines.empty() || group->other_lines.back() != line) {
    group->other_lines.push_back(static_cast<int>(line));
  }
}

std::string BadRecords::describe() const {
  std::vector<std::string> lines;
  lines.reserve(groups_.size() + 1);
  for (const auto& [file, cause, first_message, other_lines] : groups_) {
    lines.push_back(other_lines.empty() ? first_message
                                        : formatted("{} (also {} {})", first_message,
                                                    other_lines.size() == 1 ? "line" : "lines",
                                                    listed_ranges(other_lines)));
  }
  if (count_ > kMostListed) lines.push_back(formatted("These are the first {}", kMostListed));
  return join(lines, "\n  ");
}

}  // namespace zerotrain
